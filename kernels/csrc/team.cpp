#include "team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <thread>
#include <vector>

#include "relax.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace k3 {
namespace {

// Spins at first, as most waits take microseconds. A long one leaves the core to others.
template <class Done>
void wait_until(Done done) {
  constexpr int kSpins = 256, kYields = 4096;
  for (int tries = 0; !done(); tries = std::min(tries + 1, kYields)) {
    if (tries == kYields) {
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else if (tries >= kSpins) {
      std::this_thread::yield();
    } else {
      relax();
    }
  }
}

// Thread 0 leads. Each other thread has a cache line of its own to watch, and its first task is
// that of its number. So up to one task a thread needs no contended counter, and no idle thread.
class Team {
 public:
  explicit Team(int most_threads) : seats_(most_threads) {}

  void begin(int threads) { threads_ = threads; }

  void run(Index count, Task task, void* context) {
    const int needed = std::min<Index>(count, threads_);
    job_ = {count, task, context};
    next_.store(needed, std::memory_order_relaxed);
    for (int thread = 1; thread < needed; ++thread) tell(thread, kWork);
    work(0);
    for (int thread = 1; thread < needed; ++thread) {
      wait_until([&] { return order_of(thread) == kRest; });
    }
  }

  void dismiss() {
    for (int thread = 1; thread < threads_; ++thread) tell(thread, kLeave);
  }

  void follow(int thread) {
    for (;;) {
      wait_until([&] { return order_of(thread) != kRest; });
      if (order_of(thread) == kLeave) return;
      work(thread);
      tell(thread, kRest);
    }
  }

 private:
  enum Order { kRest, kWork, kLeave };

  struct alignas(64) Seat {
    std::atomic<Order> order{kRest};
  };

  struct Job {
    Index count;
    Task task;
    void* context;
  };

  Order order_of(int thread) const { return seats_[thread].order.load(std::memory_order_acquire); }
  void tell(int thread, Order order) {
    seats_[thread].order.store(order, std::memory_order_release);
  }

  void work(int thread) {
    const Job job = job_;
    for (Index task = thread; task < job.count;) {
      job.task(job.context, task, thread);
      if (next_.load(std::memory_order_relaxed) >= job.count) return;
      task = next_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  std::vector<Seat> seats_;
  int threads_ = 1;
  Job job_ = {};
  alignas(64) std::atomic<Index> next_{0};
};

struct Caller {
  Team* team;   // the one that this thread leads, if any
  bool shared;  // whether it has shared tasks with other threads
  Index counted, counts[16];
};

thread_local Caller caller;

}  // namespace

void run_tasks(Index count, int threads, Task task, void* context) {
  if (caller.counted < Index(std::size(caller.counts))) {
    caller.counts[caller.counted++] = threads > 1 ? count : 1;
  }
#ifdef _OPENMP
  if (threads > 1 && count > 1) {
    caller.shared = true;
    if (caller.team) return caller.team->run(count, task, context);
#pragma omp parallel for schedule(monotonic : dynamic) num_threads(threads)
    for (Index i = 0; i < count; ++i) task(context, i, omp_get_thread_num());
    return;
  }
#endif
  for (Index i = 0; i < count; ++i) task(context, i, 0);
}

void run_steps([[maybe_unused]] int threads, bool (*step)(void*), void* context) {
  for (caller.shared = false; !caller.shared;) {
    if (!step(context)) return;
  }
#ifdef _OPENMP
  Team team(threads);
#pragma omp parallel num_threads(threads)
  if (const int thread = omp_get_thread_num()) {
    team.follow(thread);
  } else {
    team.begin(omp_get_num_threads());
    caller.team = &team;
    while (step(context)) continue;
    caller.team = nullptr;
    team.dismiss();
  }
#endif
}

Index take_task_counts(Index* counts, Index capacity) {
  const Index taken = std::min(caller.counted, capacity);
  std::copy_n(caller.counts, taken, counts);
  caller.counted = 0;
  return taken;
}

}  // namespace k3
