#include "paging/pager.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <memory>
#include <vector>

#include "paging/crew.h"
#include "paging/guesses.h"
#include "paging/pages.h"

namespace k3::paging {
namespace {

// A drive is fastest with several long reads in flight. The readers mostly sleep.
constexpr int kReaders = 8;
constexpr Index kPieceBytes = 4 << 20;
// A read cannot be called back, so this is all that a needed one can find ahead of it on a drive.
constexpr int kGuessReaders = 2;
constexpr Index kGuessPieceBytes = kHugePageBytes;
// After this many steps with all its experts in memory, a layer wants no more guesses.
constexpr Index kCalmSteps = 4;
constexpr Index kSweepsPerChance = 16;

// Guards everything in this file. Nobody holds it during a read, a look-up or advice.
std::mutex mutex;

// The threads of this process. A forked child has none of them, and starts its own.
struct Staff {
  Crew checker{mutex, "k3-pager", 1, 1};
  std::map<Index, Crew> readers;
  std::condition_variable progress;

  Crew& readers_of(Index drive) {
    return readers.try_emplace(drive, mutex, "k3-reader", kReaders, kGuessReaders).first->second;
  }
};

Staff* staff = nullptr;

// An expert that was in memory stays there until something is read, as far as we can tell. So an
// era lasts until a pager finds an expert missing or a step faults, and within it, each expert is
// looked for only once. With all of them in memory, a step then wakes no thread.
Index era = 1;

void start_afresh() {
  staff = nullptr;
  ++era;
  mutex.unlock();
}

[[maybe_unused]] const int kForkHandlers =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, start_afresh);

// Keep in step with `Counts` in paging.py.
struct Counts {
  Index checked, read, guessed, guessed_right, read_on_guess;
};

struct Fetch {
  Index expert;
  Index unread_pieces = 0;
  Index bytes = 0;      // if it was missing
  bool is_new = false;  // it came from disk, maybe on a guess
};

// Experts to look for and read, in order. Its tasks do nothing once it is over.
struct Job {
  std::shared_ptr<Pager> pager;
  std::vector<Fetch> fetches;
  Staff* const staff = paging::staff;
  const Index era = paging::era;
  std::size_t checked = 0, released = 0;
  Index held_bytes = 0;  // read or being read, and not run yet
  bool is_checking = false, is_over = false;
};

using JobPointer = std::shared_ptr<Job>;

}  // namespace

struct Pager : std::enable_shared_from_this<Pager> {
  std::vector<std::vector<Extent>> extents;  // of each expert
  std::vector<Index> seen_in;                // the era in which each last ran, or 0
  // A long prompt may pick more experts than memory holds. Reading them all at once would evict the
  // first ones unused, so reading stays only this far ahead.
  Index window_bytes;
  std::shared_ptr<Pager> while_open;

  bool has_begun = false;
  std::vector<Index> chosen;
  JobPointer needed, guessed;
  Index calm_steps = kCalmSteps;
  Index sweeps = 0;
  GuessScores scores;
  Counts counts = {};
};

namespace {

template <class Body>
auto unlocked(Lock& lock, Body body) {
  struct Relock {
    Lock& lock;
    ~Relock() { lock.lock(); }
  } relock{lock};
  lock.unlock();
  return body();
}

// Returns null if no thread can be had. The step then reads the experts by its own faults.
JobPointer new_job(Pager& pager, const std::vector<Index>& experts) {
  if (!staff) staff = new Staff;
  if (!staff->checker.is_staffed()) return nullptr;
  const auto job = std::make_shared<Job>();
  job->pager = pager.shared_from_this();
  for (Index expert : experts) job->fetches.push_back({expert});
  return job;
}

// The job, unless it was inherited through a fork.
Job* live(const JobPointer& job) { return job && job->staff == staff ? job.get() : nullptr; }

void end(JobPointer& job) {
  if (live(job)) {
    job->is_over = true;
    staff->progress.notify_all();
  }
  job = nullptr;
}

// Looks for the expert in memory, and returns its size if any of it is missing.
Index missing_bytes(Lock& lock, const Pager& pager, Index expert) {
  const std::vector<Extent>& extents = pager.extents[expert];
  Index bytes = 0;
  if (!unlocked(lock, [&] { return std::all_of(extents.begin(), extents.end(), is_in_memory); })) {
    for (const Extent& extent : extents) bytes += extent.size();
  }
  return bytes;
}

void queue_reads(const JobPointer& job, Fetch& fetch, bool is_guess) {
  const Index step = is_guess ? kGuessPieceBytes : kPieceBytes;
  for (const Extent& extent : job->pager->extents[fetch.expert]) {
    Crew& readers = staff->readers_of(extent.drive);
    const Index first = extent.start - extent.start % kHugePageBytes;
    for (Index start = first; start < extent.end && readers.is_staffed(); start += step) {
      Extent piece = extent;
      piece.start = std::max(start, extent.start);
      piece.end = std::min(start + step, extent.end);
      const auto read = [job, &fetch, piece, is_guess](Lock& lock) {
        if (job->is_over) return;
        if (is_guess && !fetch.is_new) ++job->pager->counts.read_on_guess;
        fetch.is_new = true;
        unlocked(lock, [&] { read_in(piece); });
        if (--fetch.unread_pieces == 0) staff->progress.notify_all();
      };
      ++fetch.unread_pieces;
      is_guess ? readers.add_spare(read) : readers.add_urgent(read);
    }
  }
}

// A sweep is a step that picks most of a layer's experts, as a prefill does.
bool is_sweep(const Pager& pager) { return 2 * pager.chosen.size() > pager.extents.size(); }

// Linux evicts the oldest pages. Where the experts do not fit, those are the ones that a sweep
// needs next, so it would find none in memory. Instead, an expert that has been evicted before
// makes room for the next one itself. Each gets a chance now and then, in case memory is free again.
bool leaves_at_once(const Pager& pager, Index expert) {
  const bool has_chance = (expert + pager.sweeps) % kSweepsPerChance == 0;
  return is_sweep(pager) && pager.seen_in[expert] > 0 && !has_chance;
}

// An expert has to be picked again to earn its place beside the dense weights.
void queue_eviction(Pager& pager, Index expert, bool at_once) {
  staff->checker.add_spare([pager = pager.shared_from_this(), expert, at_once](Lock& lock) {
    unlocked(lock, [&] {
      for (const Extent& extent : pager->extents[expert]) {
        if (at_once) evict_now(extent);
        evict_first(extent);
      }
    });
  });
}

bool has_room(const Job& job) {
  return !job.is_over && job.checked < job.fetches.size() &&
         job.held_bytes < job.pager->window_bytes;
}

// An expert is looked for only when there is room to read it, as it could be evicted until then.
void queue_checks(const JobPointer& job) {
  if (job->is_checking || !has_room(*job)) return;
  job->is_checking = true;
  staff->checker.add_urgent([job](Lock& lock) {
    Pager& pager = *job->pager;
    while (has_room(*job)) {
      Fetch& fetch = job->fetches[job->checked];
      fetch.bytes = missing_bytes(lock, pager, fetch.expert);
      ++pager.counts.checked;
      if (fetch.bytes > 0) {
        ++pager.counts.read;
        job->held_bytes += fetch.bytes;
        queue_reads(job, fetch, false);
      }
      ++job->checked;
      staff->progress.notify_all();
    }
    job->is_checking = false;
  });
}

// One expert a task, so that a needed check never waits for more than one.
void queue_guess_check(const JobPointer& job) {
  staff->checker.add_spare([job](Lock& lock) {
    if (!has_room(*job)) return;
    Fetch& fetch = job->fetches[job->checked];
    fetch.bytes = missing_bytes(lock, *job->pager, fetch.expert);
    const int quarter = GuessScores::quarter_of(job->checked++, job->fetches.size());
    job->held_bytes += fetch.bytes;
    if (fetch.bytes > 0 && job->pager->scores.pays(quarter)) queue_reads(job, fetch, true);
    queue_guess_check(job);
  });
}

// The position of the first of the job's experts that is not before `expert`.
std::size_t place_of(const Job& job, Index expert) {
  const auto is_before = [&](const Fetch& fetch) { return fetch.expert < expert; };
  return std::partition_point(job.fetches.begin(), job.fetches.end(), is_before) -
         job.fetches.begin();
}

// Scores the guesses that would have needed a read, and drops the reads that have not started.
void settle_guess(Pager& pager) {
  if (const Job* job = live(pager.guessed)) {
    for (std::size_t rank = 0; rank < job->checked; ++rank) {
      const Fetch& fetch = job->fetches[rank];
      if (fetch.bytes == 0) continue;
      const bool right = std::binary_search(pager.chosen.begin(), pager.chosen.end(), fetch.expert);
      pager.scores.record(GuessScores::quarter_of(rank, job->fetches.size()), right);
      ++pager.counts.guessed;
      pager.counts.guessed_right += right;
      if (!fetch.is_new) continue;
      if (right && pager.needed) {
        pager.needed->fetches[place_of(*pager.needed, fetch.expert)].is_new = true;
      } else {
        queue_eviction(pager, fetch.expert, false);
      }
    }
  }
  end(pager.guessed);
}

bool has_arrived(const Job& job, std::size_t place) {
  if (job.is_over || place == job.fetches.size()) return true;
  return place < job.checked && job.fetches[place].unread_pieces == 0;
}

// The experts before `place` have run, which makes room for more.
void release(const JobPointer& job, std::size_t place) {
  for (; job->released < std::min(place, job->checked); ++job->released) {
    const Fetch& fetch = job->fetches[job->released];
    job->held_bytes -= fetch.bytes;
    Pager& pager = *job->pager;
    if (fetch.is_new) queue_eviction(pager, fetch.expert, leaves_at_once(pager, fetch.expert));
  }
  queue_checks(job);
}

// The distinct ids that are the pager's, with every token's first choice before any second one.
std::vector<Index> distinct(const Pager& pager, const Tensor& ids, Index first) {
  std::vector<Index> experts;
  std::vector<bool> is_listed(pager.extents.size());
  for (Index j = 0; j < ids.shape[1]; ++j) {
    for (Index token = 0; token < ids.shape[0]; ++token) {
      const Index id = ids.int32(token, j) - first;
      if (id < 0 || id >= Index(is_listed.size()) || is_listed[id]) continue;
      is_listed[id] = true;
      experts.push_back(id);
    }
  }
  return experts;
}

}  // namespace

void begin(Pager* pager, const Tensor& ids) {
  std::vector<Index> chosen = distinct(*pager, ids, 0);
  std::sort(chosen.begin(), chosen.end());
  const Lock lock(mutex);
  if (pager->has_begun && chosen == pager->chosen) return;
  pager->has_begun = true;
  pager->chosen = chosen;
  pager->sweeps += is_sweep(*pager);
  era += has_faulted();
  end(pager->needed);
  const auto is_known = [&](Index expert) { return pager->seen_in[expert] == era; };
  if (!std::all_of(chosen.begin(), chosen.end(), is_known)) {
    pager->needed = new_job(*pager, chosen);
    if (pager->needed) queue_checks(pager->needed);
  }
  settle_guess(*pager);
}

bool may_join(Pager* pager, Index expert) {
  const Lock lock(mutex);
  const Job* job = live(pager->needed);
  if (!job) return true;
  const std::size_t place = place_of(*job, expert);
  if (!has_arrived(*job, place)) return false;
  // The drives would stand idle while a whole window ran.
  Index waiting_bytes = 0;
  for (std::size_t i = job->released; i < place; ++i) waiting_bytes += job->fetches[i].bytes;
  return 2 * waiting_bytes < pager->window_bytes;
}

void wait_for(Pager* pager, Index expert) {
  Lock lock(mutex);
  const JobPointer job = pager->needed;
  if (!live(job)) return;
  const std::size_t place = place_of(*job, expert);
  release(job, place);
  staff->progress.wait(lock, [&] { return has_arrived(*job, place); });
}

void finish(Pager* pager) {
  const Lock lock(mutex);
  pager->has_begun = false;
  ++pager->calm_steps;
  if (Job* job = live(pager->needed)) {
    release(pager->needed, job->fetches.size());
    for (const Fetch& fetch : job->fetches) {
      pager->seen_in[fetch.expert] = job->era;
      if (fetch.is_new) pager->calm_steps = 0;
    }
    era += pager->calm_steps == 0;
  }
  end(pager->needed);
}

bool wants_guess(Pager* pager) {
  const Lock lock(mutex);
  return pager->calm_steps < kCalmSteps && pager->scores.takes_turn();
}

void guess(Pager* pager, const Tensor& ids, Index first) {
  const std::vector<Index> likely = distinct(*pager, ids, first);
  const Lock lock(mutex);
  end(pager->guessed);
  pager->guessed = new_job(*pager, likely);
  if (pager->guessed) queue_guess_check(pager->guessed);
}

// Python makes and frees pagers, outside any step.
#define K3_EXPORT extern "C" __attribute__((visibility("default")))

// Takes `parts` extents for each expert, of which some may be empty.
K3_EXPORT Pager* k3_open_pager(const Extent* extents, Index experts, Index parts, Index window) {
  const auto pager = std::make_shared<Pager>();
  for (Index e = 0; e < experts; ++e) {
    pager->extents.push_back(merged({extents + e * parts, extents + (e + 1) * parts}));
  }
  pager->seen_in.resize(experts);
  pager->window_bytes = window;
  pager->while_open = pager;
  return pager.get();
}

// Tasks that are under way keep the pager until they end.
K3_EXPORT void k3_close_pager(Pager* pager) {
  const Lock lock(mutex);
  const std::shared_ptr<Pager> last = std::move(pager->while_open);
  end(pager->needed);
  end(pager->guessed);
}

K3_EXPORT void k3_pager_counts(const Pager* pager, Counts* counts) {
  const Lock lock(mutex);
  *counts = pager->counts;
}

}  // namespace k3::paging
