#include "scratch.h"

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>
#include <vector>

namespace k3 {
namespace {

constexpr Index kCacheLine = 64;
constexpr Index kHugePage = 2 << 20;

#ifdef K3_SANITIZE
constexpr bool kExactSizes = true;  // so that an overrun leaves the allocation
#else
constexpr bool kExactSizes = false;
#endif

struct Block {
  std::unique_ptr<void, decltype(&std::free)> memory{nullptr, &std::free};
  Index size = 0;
};

Block allocate(Index size) {
  // Huge pages spread a block evenly over the sets of the L2 cache, and spare the TLB.
  const bool huge = !kExactSizes && size >= kHugePage / 8;
  if (huge) size = (size + kHugePage - 1) / kHugePage * kHugePage;
  void* memory;
  if (posix_memalign(&memory, huge ? kHugePage : kCacheLine, size) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  if (huge) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return {{memory, &std::free}, size};
}

// A thread's n-th live array is always in its n-th block.
thread_local std::vector<Block> blocks;
thread_local std::size_t live = 0;

}  // namespace

void* push_scratch(Index bytes) {
  if (live == blocks.size()) blocks.emplace_back();
  Block& block = blocks[live];
  if (kExactSizes || block.size < bytes) block = allocate(bytes);
  ++live;
  return block.memory.get();
}

void pop_scratch() { --live; }

}  // namespace k3
