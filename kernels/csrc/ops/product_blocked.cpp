// Multiplies many tokens by a weight, where arithmetic is most of the cost.
//
// Lanes run along the tokens and weights are broadcast, so weights are never transposed. A block of
// them is decoded once into L2, and each panel of tokens stays in L1 while the block passes by.
#include "ops/decode_block.h"
#include "ops/product.h"

namespace k3::K3_ISA {
namespace {

// `upcoming` is a share of the next panel, which is fetched a line at a time along the way.
template <int Vectors, bool Paired>
__attribute__((noinline)) void add_tile(float* sums, const float* weights, const float* panel,
                                        Index depth, const float* upcoming) {
  K3_UNROLL for (int r = 0; r < kTileRows; ++r) prefetch(sums + r * kPanel);
  Tile<kTileRows, Vectors, Paired> tile;
  for (Index word = 0; word < depth; word += kLanes) {
    prefetch_to_l2(upcoming, word * sizeof(float));
    K3_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      tile.add_outer(weights + word * kTileRows + lane, kLanes, panel + (word + lane) * kPanel);
    }
  }
  tile.add_to(sums, kPanel);
}

template <class Format>
void multiply_as(Product& out, const PackedTokens& x, const Matrix& weight, Range rows,
                 ProductScratch& scratch) {
  constexpr bool kPaired = Format::kPaired;
  const Index tiles = ceil_div(rows.size, kTileRows), panels = x.panels();
  const Index panel_sums = tiles * kTileRows * kPanel;  // sums are [panel][row][kPanel tokens]
  fill_zero(scratch.sums, panels * panel_sums);

  for (Index word = 0; word < x.words(); word += kBlockDepth) {
    const Index depth = x.depth_from(word);
    decode_block<Format, kTileRows>(scratch.weights, weight, rows, {word, depth}, x.columns);

    // The next block arrives from memory while this one is used, a few rows with each tile.
    const Range next = {word + depth, x.depth_from(word + depth)};
    Index fetched = next.size > 0 ? 0 : rows.size;

    for (Index p = 0; p < panels; ++p) {
      const float* panel = x.panel_at(word, p);
      const float* next_panel = next.size > 0 || p + 1 < panels ? panel + depth * kPanel : x.data;
      const auto add = x.tokens - p * kPanel > kLanes ? add_tile<2, kPaired> : add_tile<1, kPaired>;
      for (Index tile = 0; tile < tiles; ++tile) {
        while (fetched < rows.size && fetched * panels < (p * tiles + tile + 1) * kTileRows) {
          prefetch_groups<Format>(weight.row(rows.start + fetched++), next.start / Format::kWords,
                                  next.size / Format::kWords);
        }
        add(scratch.sums + p * panel_sums + tile * kTileRows * kPanel,
            scratch.weights + tile * kTileRows * depth, panel, depth,
            next_panel + tile % kPanel * depth);
      }
    }
  }

  for (Index t = 0; t < x.tokens; ++t) {
    const float* sums = scratch.sums + t / kPanel * panel_sums + t % kPanel;
    for (Index r = 0; r < rows.size; ++r) out.of[t][r] = sums[r * kPanel];
  }
}

}  // namespace

void multiply_blocked(Product& out, const PackedTokens& x, const Matrix& weight, Range rows,
                      ProductScratch& scratch) {
  with_format(x.encoding, x.paired,
              [&](auto format) { multiply_as<decltype(format)>(out, x, weight, rows, scratch); });
}

}  // namespace k3::K3_ISA
