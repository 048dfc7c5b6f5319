// Cuts an op's work into tasks.
#pragma once

#include <sched.h>

#include "simd/vec.h"
#include "team.h"

namespace k3::K3_ISA {

// Below this many elements, waking the other threads costs more than it saves. The answer is one
// or all, since libgomp ends the threads that a smaller team leaves out.
constexpr int threads_for(Index elements, int threads) { return elements < 32768 ? 1 : threads; }

// Calls body(task, thread) for each task, as `run_tasks` does.
template <class Body>
void parallel_for(Index tasks, int threads, Body body) {
  const Task call = [](void* context, Index task, int thread) {
    (*static_cast<Body*>(context))(task, thread);
  };
  run_tasks(tasks, threads, call, &body);
}

// Lets tasks of a `parallel_for` do one part of their work in order. A later turn must belong to a
// later task: then whatever a task waits for is already running.
class alignas(kCacheLine) Turns {
 public:
  template <class Body>
  void take(Index turn, Body body) {
    while (__atomic_load_n(&next_, __ATOMIC_ACQUIRE) != turn) sched_yield();
    body();
    __atomic_store_n(&next_, turn + 1, __ATOMIC_RELEASE);
  }

 private:
  Index next_ = 0;
};

struct Range {
  Index start, size;

  constexpr Index end() const { return start + size; }
};

// Cuts [0, total) at multiples of `unit` into nearly equal parts of at most `limit`, which is such
// a multiple too. Where it can, it makes as many for each thread.
class Partition {
 public:
  constexpr Partition(Index total, Index unit, Index limit, int threads = 1)
      : total_(total),
        unit_(unit),
        units_(ceil_div(total, unit)),
        parts_(min(units_, round_up(ceil_div(total, limit), threads))) {}

  constexpr Index size() const { return parts_; }

  constexpr Range operator[](Index part) const { return {cut(part), cut(part + 1) - cut(part)}; }

 private:
  constexpr Index cut(Index part) const { return min(total_, part * units_ / parts_ * unit_); }

  Index total_, unit_, units_, parts_;
};

// Calls body(row, thread) for each row, handing out a few rows at a time.
template <class Body>
void parallel_rows(Index rows, Index width, int threads, Body body) {
  const Partition parts(rows, 1, ceil_div(65536, max(width, 1)), threads);
  parallel_for(parts.size(), threads_for(rows * width, threads), [&](Index part, int thread) {
    const Range range = parts[part];
    for (Index row = range.start; row < range.end(); ++row) body(row, thread);
  });
}

}  // namespace k3::K3_ISA
