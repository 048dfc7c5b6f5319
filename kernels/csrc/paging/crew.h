// Threads that sleep until they are given a task. All of a process's layers share them.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>

namespace k3::paging {

using Lock = std::unique_lock<std::mutex>;

// Runs tasks in the order given, but a spare task only while no urgent one waits or runs. Every
// call and task holds `mutex`, and a task lets go of it while it asks anything of Linux. The
// threads never end, so a crew is never destroyed.
class Crew {
 public:
  using Task = std::function<void(Lock&)>;

  // At most `spare_threads` run spare tasks, so the others are always free for urgent ones.
  Crew(std::mutex& mutex, const char* name, int threads, int spare_threads);

  // False if the system would not start a single thread.
  bool is_staffed() const { return threads_ > 0; }

  void add_urgent(Task task);
  void add_spare(Task task);

 private:
  struct Queue {
    std::deque<Task> waiting;
    int running = 0;
  };

  Queue* next();
  void work(Lock lock);

  std::condition_variable woken_;
  Queue urgent_, spare_;
  int threads_ = 0;
  const int spare_threads_;
};

}  // namespace k3::paging
