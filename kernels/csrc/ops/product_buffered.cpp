// Multiplies many tokens, and gives exactly the bits that the streamed product would.
//
// A block of weights is decoded once into L2, and each band of tokens stays in L1 while the block
// passes by. Lanes run along the columns, so an output keeps a vector of sums from block to block.
#include "ops/decode_block.h"
#include "ops/product.h"

namespace k3::K3_ISA {
namespace {

constexpr int kRows = kTileRows / 2, kParts = kGroup / kLanes;
constexpr Index kTiles = kBufferRows / kRows;

// `upcoming` is this tile's share of the next band, which is fetched along the way.
__attribute__((noinline)) void add_tile(float* sums, const float* weights, const float* band,
                                        Index depth, const float* upcoming) {
  Vec tile[kBufferedBand][kRows];
  K3_UNROLL for (int t = 0; t < kBufferedBand; ++t) {
    K3_UNROLL for (int r = 0; r < kRows; ++r) {
      tile[t][r] = load(sums + (t * kBufferRows + r) * kLanes);
      prefetch(sums, ((t + kBufferedBand) * kBufferRows + r) * sizeof(Vec));
    }
  }
  for (Index column = 0; column < depth; column += kGroup) {
    prefetch(upcoming, column * (kBufferedBand * sizeof(float) / kTiles));
    K3_UNROLL for (int part = 0; part < kParts; ++part) {
      Vec rows[kRows];
      K3_UNROLL for (int r = 0; r < kRows; ++r) {
        rows[r] = load(weights + column * kRows + (part * kRows + r) * kLanes);
      }
      K3_UNROLL for (int t = 0; t < kBufferedBand; ++t) {
        const Vec inputs = load(band + column * kBufferedBand + t * kGroup + part * kLanes);
        K3_UNROLL for (int r = 0; r < kRows; ++r) add_product(tile[t][r], rows[r], inputs);
      }
    }
  }
  K3_UNROLL for (int t = 0; t < kBufferedBand; ++t) {
    K3_UNROLL for (int r = 0; r < kRows; ++r) {
      store(sums + (t * kBufferRows + r) * kLanes, tile[t][r]);
    }
  }
}

// `later` are the rows that come after these. `sums` is [token][kBufferRows][kLanes].
template <class Format>
void add_rows(float* sums, float* block, const PackedTokens& x, const Matrix& weight, Range rows,
              Range later) {
  const Index bands = x.bands(), width = x.words(), tiles = ceil_div(rows.size, kRows);
  for (Index column = 0; column < width; column += kBufferDepth) {
    const Index depth = min(kBufferDepth, width - column);
    decode_block<Format, kRows>(block, weight, rows, {column, depth}, x.columns);

    // The next block arrives from memory while this one is used, a few rows with each tile.
    const Index next = (column + depth) % width, next_depth = min(kBufferDepth, width - next);
    const Range next_rows = next ? rows : later;
    Index fetched = 0;

    for (Index band = 0; band < bands; ++band) {
      const float* upcoming = band + 1 < bands ? x.band_at(column, band + 1) : x.band_at(next, 0);
      for (Index tile = 0; tile < tiles; ++tile) {
        while (fetched < next_rows.size && fetched * bands < (band * tiles + tile + 1) * kRows) {
          prefetch_groups<Format>(weight.row(next_rows.start + fetched++), next / kGroup,
                                  next_depth / kGroup);
        }
        add_tile(sums + (band * kBufferedBand * kBufferRows + tile * kRows) * kLanes,
                 block + tile * kRows * depth, x.band_at(column, band), depth,
                 beyond(upcoming, tile * depth * kBufferedBand * sizeof(float) / kTiles));
      }
    }
  }
}

}  // namespace

void multiply_buffered(Product& out, const PackedTokens& x, const Matrix& weight, Range rows,
                       ProductScratch& scratch) {
  const auto rows_from = [&](Index row) { return Range{row, min(kBufferRows, rows.end() - row)}; };
  for (Range some = rows_from(rows.start); some.size > 0; some = rows_from(some.end())) {
    fill_zero(scratch.sums, x.bands() * kBufferedBand * kBufferRows * kLanes);
    with_format(x.encoding, /*paired=*/false, [&](auto format) {
      add_rows<decltype(format)>(scratch.sums, scratch.weights, x, weight, some,
                                 rows_from(some.end()));
    });
    for (Index t = 0; t < x.tokens; ++t) {
      for (Index r = 0; r < some.size; r += 4) {
        Vec four[4];
        __builtin_memcpy(four, scratch.sums + (t * kBufferRows + r) * kLanes, sizeof four);
        const Quad totals = sum_four(four);
        __builtin_memcpy(&out.of[t][some.start - rows.start + r], &totals, sizeof totals);
      }
    }
  }
}

}  // namespace k3::K3_ISA
