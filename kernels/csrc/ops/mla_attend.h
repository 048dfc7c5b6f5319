// Attention of some heads of one token to some cached rows, by online softmax.
//
// All heads share the cached rows, so even one token is a matrix product: lanes run along the
// heads, and the cache is broadcast. The softmax then needs no mask and no sum across lanes.
#pragma once

#include "kernels.h"
#include "ops/parallel.h"
#include "simd/tile.h"

namespace k3::K3_ISA {

constexpr Index kMaxHeads = round_up(48, kPanel);  // so that queries, sums and keys share L2

struct Attention {
  const MlaArgs& args;
  Index rank, width;  // of c, and of [c | r]

  // A result is `rank` weighted sums, then the largest score and the sum of the weights.
  Index result_floats() const { return rank + 2; }
  Index scratch_floats() const;

  // `queries` is [heads][query_stride], folded and scaled. `results` is [heads][result_floats()].
  void run(float* results, const float* queries, Index query_stride, Index heads, Index sequence,
           Range keys, float* scratch) const;
};

inline Byte* cached_row(const MlaArgs& args, Index sequence, Index position) {
  const Index page_size = args.pages.shape[1];
  return args.pages.at(args.page_table.int32(sequence, position / page_size), position % page_size);
}

}  // namespace k3::K3_ISA
