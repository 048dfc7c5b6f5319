#include "paging/crew.h"

#include <pthread.h>

#include <system_error>
#include <thread>

namespace k3::paging {

Crew::Crew(std::mutex& mutex, const char* name, int threads, int spare_threads)
    : spare_threads_(spare_threads) {
  try {
    for (; threads_ < threads; ++threads_) {
      std::thread thread([this, &mutex] { work(Lock(mutex)); });
      pthread_setname_np(thread.native_handle(), name);
      thread.detach();
    }
  } catch (const std::system_error&) {
    // The process is at its limit of threads. Those that did start do all the work.
  }
}

void Crew::add_urgent(Task task) {
  urgent_.waiting.push_back(std::move(task));
  woken_.notify_one();
}

void Crew::add_spare(Task task) {
  spare_.waiting.push_back(std::move(task));
  if (next()) woken_.notify_one();
}

Crew::Queue* Crew::next() {
  if (!urgent_.waiting.empty()) return &urgent_;
  const bool has_room = urgent_.running == 0 && spare_.running < spare_threads_;
  return has_room && !spare_.waiting.empty() ? &spare_ : nullptr;
}

void Crew::work(Lock lock) {
  for (;;) {
    woken_.wait(lock, [&] { return next(); });
    Queue& queue = *next();
    const Task task = std::move(queue.waiting.front());
    queue.waiting.pop_front();
    ++queue.running;
    if (next()) woken_.notify_one();
    task(lock);
    --queue.running;
  }
}

}  // namespace k3::paging
