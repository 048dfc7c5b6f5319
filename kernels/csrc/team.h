// Shares tasks among the OpenMP threads that torch also uses.
#pragma once

#include "tensor.h"

namespace k3 {

using Task = void (*)(void* context, Index task, int thread);

// Runs tasks 0 to count - 1. Threads take them in order as they come free, so a slow or shared core
// holds up no other.
void run_tasks(Index count, int threads, Task task, void* context);

// Calls `lead` inside one parallel region, whose other threads wait for the tasks that it runs.
// `lead` must not throw.
void with_team(int threads, void (*lead)(void* context), void* context);

// Reports how many threads each of the calling thread's `run_tasks` could have used since the last
// report, for as many as `capacity`. Returns how many it wrote.
Index take_task_counts(Index* counts, Index capacity);

}  // namespace k3
