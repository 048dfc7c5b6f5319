// Asks Linux which pages of a mapped file are in memory, and advises it on what to keep there.
// Advice changes no value, so where the system refuses it, only speed is lost.
#pragma once

#include <vector>

#include "tensor.h"

namespace k3::paging {

constexpr Index kHugePageBytes = 2 << 20;

// Consecutive addresses of a mapped file. Python packs these, as `Pager` in paging.py describes.
struct Extent {
  Index start, end;
  Index drive;
  Index reveals_cache;  // whether `mincore` tells this user the truth about the file

  Index size() const { return end - start; }
};

// Sorts extents, joins neighbours and drops the empty ones.
std::vector<Extent> merged(std::vector<Extent> extents);

bool is_in_memory(const Extent& extent);

// Reads and maps these pages and no others. From Linux 5.14 it also waits for them.
void read_in(const Extent& extent);

// Linux then evicts these pages before others, unless they are used again.
void evict_first(const Extent& extent);

// Spares pages that hold other bytes too, or that another process maps. Linux allows this only
// where it `reveals_cache`.
void evict_now(const Extent& extent);

// Says whether this thread has had to wait for a page from disk since it last asked.
bool has_faulted();

}  // namespace k3::paging
