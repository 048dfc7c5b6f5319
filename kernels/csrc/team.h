// Shares tasks among the OpenMP threads that torch also uses.
#pragma once

#include "tensor.h"

namespace k3 {

using Task = void (*)(void* context, Index task, int thread);

// Runs tasks 0 to count - 1. Threads take them in order as they come free, so a slow or shared core
// holds up no other.
void run_tasks(Index count, int threads, Task task, void* context);

// Calls `step` until it returns false. After the first step that shares tasks, the others run inside
// one parallel region, whose threads wait for theirs. `step` must not throw.
void run_steps(int threads, bool (*step)(void* context), void* context);

// Reports how many threads each of the calling thread's `run_tasks` could have used since the last
// report, for as many as `capacity`. Returns how many it wrote.
Index take_task_counts(Index* counts, Index capacity);

}  // namespace k3
