// Decodes a block of weights, for products that use each weight many times.
#pragma once

#include "ops/formats.h"
#include "ops/parallel.h"

namespace k3::K3_ISA {

template <class Format, int TileRows>
K3_INLINE void decode_group(float* target, Row row, Index group) {
  constexpr int kParts = Format::kParts;
  Vec parts[kParts];
  K3_UNROLL for (int p = 0; p < kParts; ++p) parts[p] = Format::decode(row, group, p);
  K3_UNROLL for (int p = 0; p < kParts; ++p) store(target + p * TileRows * kLanes, parts[p]);
}

// `block` is [tile][vector of words][TileRows][kLanes], which a tile reads in order.
// `words` are whole groups, and the matrix has `width` columns.
template <class Format, int TileRows>
void decode_block(float* block, const Matrix& weight, Range rows, Range words, Index width) {
  const Index first = words.start / Format::kWords, end = words.end() / Format::kWords;
  const Index whole = min(end, whole_groups<Format>(width));
  typename Format::Reader reader;
  for (Index r = 0; r < round_up(rows.size, TileRows); ++r) {
    // The last tile is filled up with copies of the last row, whose sums go unused.
    const Row row = reader.open(weight, rows.start + min(r, rows.size - 1), first, end - first);
    float* target = block + r / TileRows * TileRows * words.size + r % TileRows * kLanes;
    for (Index group = first; group < whole; ++group, target += TileRows * Format::kWords) {
      decode_group<Format, TileRows>(target, row, group);
    }
    if (whole < end) {
      Remainder<Format> remainder;
      decode_group<Format, TileRows>(target, remainder.copy(row, width), 0);
    }
  }
}

}  // namespace k3::K3_ISA
