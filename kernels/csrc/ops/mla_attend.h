// Attends some heads of one token to some cached rows, with an online softmax.
//
// All heads share the cached rows, so even one token is a matrix product: lanes run along the
// heads, and the cache is broadcast. The softmax then needs no mask and no sum across lanes.
#pragma once

#include "kernels.h"
#include "ops/parallel.h"
#include "simd/tile.h"

namespace k3::K3_ISA {

constexpr Index kSegmentKeys = 768;

struct Token {
  Index row, sequence, length;  // it sees `length` keys, its own included

  Index segments() const { return ceil_div(length, kSegmentKeys); }
  Range segment(Index i) const {
    return {i * kSegmentKeys, min(kSegmentKeys, length - i * kSegmentKeys)};
  }
};

// Heads come in panels of kPanel. A panel's queries are [width][kPanel], folded and scaled. Its
// result is [row][kPanel]: the weighted sums, then the largest score and the sum of the weights.
struct Attention {
  const MlaArgs& args;
  Index rank, width;  // of c, and of [c | r]
  Index first_column = 0;

  // Takes only some columns of c. Such a strip cannot score keys.
  Attention strip(Range columns) const { return {args, columns.size, columns.size, columns.start}; }

  Index sum_rows() const { return round_up(rank, kTileRows); }
  Index query_floats() const { return round_up(width, kPanel) * kPanel; }
  Index result_floats() const { return (sum_rows() + 2) * kPanel; }
  // An odd count of cache lines, so that a column of keys falls in every cache set.
  Index key_stride() const { return round_up(max(width, sum_rows()), 32) + 16; }
  Index scratch_floats() const;

  // For as many panels as `heads` fill.
  void run(float* results, const float* queries, Index heads, Index sequence, Range keys,
           float* scratch) const;

  // The two halves of `run`, for one panel. `scores` is [key][kPanel], in whole tiles of keys.
  void score(float* scores, const float* queries, Index heads, Index sequence, Range keys,
             float* scratch) const;
  void sum(float* result, const float* scores, Index heads, Index sequence, Range keys,
           float* scratch) const;

  // Adds one panel's result for later keys to that so far.
  void merge(float* kept, const float* later) const;

  // One panel's weighted means, as [heads][stride].
  void finish(float* means, Index stride, const float* result, Index heads) const;
};

// The fewest strips that keep three in four threads busy, where whole segments make `tasks` tasks.
Index count_strips(const Attention& attention, Index tasks, int threads);

// Replaces each token's panels of queries with their weighted means, as `finish` writes them.
void attend_in_strips(const Attention& attention, const Token* tokens, Index count, float* queries,
                      Index strip_count, int threads);

inline Byte* cached_row(const MlaArgs& args, Index sequence, Index position) {
  const Index page_size = args.pages.shape[1];
  return args.pages.at(args.page_table.int32(sequence, position / page_size), position % page_size);
}

}  // namespace k3::K3_ISA
