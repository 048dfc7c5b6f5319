#include "paging/pages.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

namespace k3::paging {
namespace {

constexpr int kCold = 20, kPageOut = 21, kPopulateRead = 22;  // older headers lack these
// Linux cuts a `MADV_WILLNEED` to the read-ahead or transfer size of the disk, which may be this.
constexpr Index kRequestBytes = 128 << 10;
constexpr Index kSamples = 8;

const Index kPage = sysconf(_SC_PAGESIZE);

void advise(Index start, Index end, int advice) {
  start -= start % kPage;
  madvise(reinterpret_cast<void*>(start), end - start, advice);
}

// Starts reading small pages. Faults alone would keep only the disk's `read_ahead_kb` in flight,
// and read past both ends.
void request(Index start, Index end) {
  for (Index at = start - start % kPage; at < end; at += kRequestBytes) {
    advise(at, std::min(at + kRequestBytes, end), MADV_WILLNEED);
  }
}

// Once memory is full, Linux takes longer to evict and replace small pages than a drive takes to
// read them. Only a fault reads a huge page, and only under advice that would change how the
// weights' own mapping is evicted. So the faults are taken in a second mapping of the same bytes.
void read_huge_pages(Index start, Index end) {
  const Index size = end - start;
  void* twin = mremap(reinterpret_cast<void*>(start), 0, size, MREMAP_MAYMOVE);
  if (twin == MAP_FAILED) return;
  if (madvise(twin, size, MADV_HUGEPAGE) == 0 && madvise(twin, size, MADV_RANDOM) == 0) {
    for (Index at = 0; at < size; at += kHugePageBytes) {
      madvise(static_cast<char*>(twin) + at, kPage, kPopulateRead);
    }
  }
  munmap(twin, size);
}

bool is_cached(Index first, Index pages) {
  constexpr Index kAtOnce = 1024;
  unsigned char flags[kAtOnce];
  for (Index done = 0; done < pages; done += kAtOnce) {
    const Index count = std::min(kAtOnce, pages - done);
    void* start = reinterpret_cast<void*>((first + done) * kPage);
    if (mincore(start, count * kPage, flags) != 0) return false;
    if (!std::all_of(flags, flags + count, [](int flag) { return flag & 1; })) return false;
  }
  return true;
}

// This process's page table needs no rights to the file. It is slow, so only a few pages are tried.
bool seems_attached(Index first, Index pages) {
  const int table = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
  if (table < 0) return false;
  bool attached = true;
  for (Index n = 0; n < kSamples && attached; ++n) {
    const Index page = first + pages * (2 * n + 1) / (2 * kSamples);
    std::uint64_t entry;
    attached = pread(table, &entry, sizeof entry, page * sizeof entry) > 0 && entry >> 63;
  }
  close(table);
  return attached;
}

}  // namespace

std::vector<Extent> merged(std::vector<Extent> extents) {
  std::sort(extents.begin(), extents.end(), [](auto& a, auto& b) { return a.start < b.start; });
  std::vector<Extent> joined;
  for (const Extent& extent : extents) {
    if (extent.size() == 0) continue;
    Extent* last = joined.empty() ? nullptr : &joined.back();
    if (last && extent.start - last->end < kPage && extent.drive == last->drive) {
      last->end = std::max(last->end, extent.end);
      last->reveals_cache &= extent.reveals_cache;
    } else {
      joined.push_back(extent);
    }
  }
  return joined;
}

bool is_in_memory(const Extent& extent) {
  const Index first = extent.start / kPage, pages = (extent.end + kPage - 1) / kPage - first;
  return extent.reveals_cache ? is_cached(first, pages) : seems_attached(first, pages);
}

void read_in(const Extent& extent) {
  const Index first = (extent.start + kHugePageBytes - 1) / kHugePageBytes * kHugePageBytes;
  const Index last = extent.end / kHugePageBytes * kHugePageBytes;
  if (first < last) {
    request(extent.start, first);
    request(last, extent.end);
    read_huge_pages(first, last);
  }
  request(extent.start, extent.end);  // whatever is still missing
  advise(extent.start, extent.end, kPopulateRead);
}

void evict_first(const Extent& extent) { advise(extent.start, extent.end, kCold); }

void evict_now(const Extent& extent) {
  const Index first = (extent.start + kPage - 1) / kPage * kPage, last = extent.end / kPage * kPage;
  if (first < last) advise(first, last, kPageOut);
}

bool has_faulted() {
  thread_local long faults = 0;
  rusage usage;
  getrusage(RUSAGE_THREAD, &usage);
  return std::exchange(faults, usage.ru_majflt) != usage.ru_majflt;
}

}  // namespace k3::paging
