#include "meeting.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <climits>
#include <stdexcept>
#include <string>
#include <thread>

#include "relax.h"

#ifdef __linux__
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

namespace k3 {
namespace {

using Word = std::atomic<std::uint32_t>;
using Clock = std::chrono::steady_clock;

// The shared memory has a row for each rank: a page of its own, and then its two boxes. The first
// row's page also holds the barrier. Keep in step with collectives/cpu.py.
constexpr Index kPageBytes = 4096;

struct Page {
  Word has_left;  // Python sets this
  Index subjects[2];
  alignas(128) Word arrived;
  alignas(128) Word round;
  alignas(128) Word sleepers;
};

constexpr double kSecondsBeforeYielding = 10e-6;
// A sleeper wakes this often, to see whether the others are still there.
constexpr long kCheckNanoseconds = 100'000'000;

Page& page(const Group& group, Index rank) { return *group.memory.at<Page>(rank); }

double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// Python shares memory only on Linux.
void sleep_while([[maybe_unused]] Word& word, [[maybe_unused]] std::uint32_t value) {
#ifdef __linux__
  const timespec timeout = {0, kCheckNanoseconds};
  syscall(SYS_futex, &word, FUTEX_WAIT, value, &timeout, nullptr, 0);
#endif
}

void wake_all([[maybe_unused]] Word& word) {
#ifdef __linux__
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
#endif
}

// Each rank locks one byte of the file. The system unlocks it however the process ends, even if
// nobody reaps it, and a forked child does not keep it.
bool is_alive(const Group& group, Index rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = rank;
  lock.l_len = 1;
  return fcntl(group.file, F_GETLK, &lock) != 0 || lock.l_type != F_UNLCK;
}

[[noreturn]] void leave(const Group& group, const std::string& reason) {
  page(group, group.rank).has_left = true;
  throw std::runtime_error(reason);
}

std::string name(Index rank) { return "rank " + std::to_string(rank); }

}  // namespace

Meeting::Meeting(const Group& group, Index subject)
    : group_(group), subject_(subject), round_(page(group, 0).round) {
  if (page(group, group.rank).has_left) leave(group, "this rank has left after an error");
}

Index Meeting::box_bytes() const { return (group_.memory.shape[1] - kPageBytes) / 2; }

Byte* Meeting::outbox() const { return box(group_.rank, round_); }

const Byte* Meeting::posted(Index rank) const { return box(rank, round_ - 1); }

Byte* Meeting::box(Index rank, std::uint32_t round) const {
  return group_.memory.at(rank, kPageBytes + round % 2 * box_bytes());
}

void Meeting::meet() {
  Page& barrier = page(group_, 0);
  page(group_, group_.rank).subjects[round_ % 2] = subject_;
  if (++barrier.arrived == group_.ranks()) {
    barrier.arrived = 0;
    ++barrier.round;
    if (barrier.sleepers) wake_all(barrier.round);
  } else {
    wait();
  }
  for (Index rank = 0; rank < group_.ranks(); ++rank) {
    if (page(group_, rank).subjects[round_ % 2] != subject_) {
      leave(group_, name(rank) + " is out of step: it sent a tensor of another kind or shape");
    }
  }
  ++round_;
}

// Spinning answers soonest, but the rank that is awaited may need this very core.
void Meeting::wait() const {
  Page& barrier = page(group_, 0);
  const Clock::time_point start = Clock::now();
  for (double waited = 0; barrier.round == round_ && waited < group_.spin_seconds;) {
    waited < kSecondsBeforeYielding ? relax() : std::this_thread::yield();
    waited = seconds_since(start);
  }
  while (barrier.round == round_) {
    ++barrier.sleepers;
    sleep_while(barrier.round, round_);
    --barrier.sleepers;
    if (barrier.round == round_) check_others(seconds_since(start));
  }
}

void Meeting::check_others(double waited) const {
  // A rank may have passed this meeting, its last, and gone. So the round is read again after.
  const auto is_stuck = [&] { return page(group_, 0).round == round_; };
  for (Index rank = 0; rank < group_.ranks(); ++rank) {
    if (rank != group_.rank && !page(group_, rank).has_left && !is_alive(group_, rank) &&
        is_stuck()) {
      leave(group_, name(rank) + " has died");
    }
  }
  for (Index rank = 0; rank < group_.ranks(); ++rank) {
    if (page(group_, rank).has_left && is_stuck()) {
      leave(group_, name(rank) + " has left after an error");
    }
  }
  if (waited > group_.patience_seconds) {
    leave(group_, "the other ranks did not come in " + std::to_string(Index(waited)) + " s");
  }
}

}  // namespace k3
