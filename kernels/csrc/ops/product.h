// Computes one thread's part of x · weightᵀ. The linear op, the experts and MLA are built on it.
//
// Weights stay as stored, and the activations are rearranged to match the order in which the
// weights decode. There are three methods: *streamed* for a few tokens, *blocked* for many, and the
// slower *buffered*, which adds many tokens' sums in the streamed order. Within one order, a
// token's result depends neither on other tokens nor on how the work is divided. Encodings whose
// activations are rounded have a fourth method, *integer*, for any number of tokens.
#pragma once

#include "ops/formats.h"
#include "ops/parallel.h"
#include "simd/tile.h"

namespace k3::K3_ISA {

constexpr Index kMaxStreamedTokens = 20;
constexpr Index kMaxTokens = 320;
constexpr Index kRowUnit = 12;  // every tile's height divides this
constexpr Index kMaxRows = 144;
constexpr Index kBlockDepth = 4096 / kPanel;  // a panel this deep takes half of a 32 KB L1 cache
constexpr Index kMaxBand = 6, kBufferedBand = 4;
constexpr Index kBufferRows = 48, kBufferDepth = 4096 / kLanes;
constexpr Index kIntegerSpanWords = 10 * kLanes;  // of a token, for kLanes groups

// Where tokens come from. Token t is row `index[t]`, or row t with no index.
struct TokenRows {
  const void* data;
  Index stride;  // in bytes
  Dtype dtype;
  const std::int32_t* index = nullptr;

  const void* row(Index token) const {
    return static_cast<const Byte*>(data) + (index ? index[token] : token) * stride;
  }
};

enum class Method { kStreamed, kBuffered, kBlocked, kInteger };

// Up to kMaxTokens activations, arranged for one method and for weights of one encoding.
//   streamed, buffered: [band][group][token of the band][word of the group]
//   blocked:            [block of kBlockDepth words][panel][word][kPanel tokens]
//   integer:            see product_integer.cpp
struct PackedTokens {
  float* data;
  Index tokens, columns;
  Encoding encoding;
  bool paired;
  Method method;
  Index band;  // the tokens that share a tile

  // `dtype` is the model's activations'. An invariant product gives a token the same bits however
  // many others there are.
  static PackedTokens plan(float* data, Index tokens, Index columns, Dtype dtype, Encoding encoding,
                           bool invariant);

  // A size that is enough for any count of tokens up to this one.
  static Index capacity(Index tokens, Index columns) {
    return round_up(tokens, tokens <= kMaxBand ? kBufferedBand : kPanel) * most_words(columns);
  }
  static Index most_words(Index columns) {
    return max(round_up(columns, kGroup), kIntegerSpanWords + kLanes);
  }

  Index groups() const { return ceil_div(columns, kGroup); }
  Index spans() const { return ceil_div(groups(), kLanes); }
  Index bands() const { return ceil_div(tokens, band); }
  Index panels() const { return method == Method::kInteger ? tokens : ceil_div(tokens, kPanel); }
  Index size() const { return bands() * band * words(); }
  Index words() const {  // of one token
    if (method == Method::kInteger) return spans() * kIntegerSpanWords + kLanes;
    return groups() * (paired ? kGroup / 2 : kGroup);
  }

  float* band_at(Index word, Index index) const { return data + (index * words() + word) * band; }

  Index depth_from(Index word) const { return min(kBlockDepth, words() - word); }
  float* panel_at(Index word, Index panel) const {
    return data + (word * panels() + panel * depth_from(word)) * kPanel;
  }

  // Threads may fill different panels at once.
  void fill(Index panel, const TokenRows& source) const;
};

struct alignas(kCacheLine) Product {
  float of[kMaxTokens][kMaxRows];  // [token][row - rows.start]
};

struct alignas(kCacheLine) ProductScratch {
  float weights[max(kMaxRows * kBlockDepth, kBufferRows* kBufferDepth)];
  float sums[kMaxTokens * max(kMaxRows, kBufferRows* kLanes)];
};

// With only a few tiles for each thread, even shares matter more than whole tiles.
inline Partition row_blocks(Index rows, int threads) {
  return {rows, rows < 8 * kRowUnit * threads ? 1 : kRowUnit, kMaxRows, threads};
}
inline Partition token_blocks(Index tokens) { return {tokens, kPanel, kMaxTokens}; }

// How far ahead to fetch, so as to be at least `bytes` on. A rank's slice of columns has gaps that
// hold other ranks' weights, so there it is the same column of a later row.
inline Index fetch_distance(Index bytes, Index row_bytes, Index stride) {
  const bool has_gaps = row_bytes > 0 && 2 * stride >= 3 * row_bytes;
  return has_gaps ? ceil_div(bytes, row_bytes) * stride : bytes;
}

void round_token(const PackedTokens& x, Index token, const void* row, Dtype dtype);

void multiply_integers(Product& out, const PackedTokens& x, const Matrix& weight, Range rows);
void multiply_streamed(Product& out, const PackedTokens& x, const Matrix& weight, Range rows);
void multiply_buffered(Product& out, const PackedTokens& x, const Matrix& weight, Range rows,
                       ProductScratch& scratch);
void multiply_blocked(Product& out, const PackedTokens& x, const Matrix& weight, Range rows,
                      ProductScratch& scratch);

inline void multiply(Product& out, const PackedTokens& x, const Matrix& weight, Range rows,
                     ProductScratch& scratch) {
  if (x.method == Method::kInteger) multiply_integers(out, x, weight, rows);
  if (x.method == Method::kStreamed) multiply_streamed(out, x, weight, rows);
  if (x.method == Method::kBuffered) multiply_buffered(out, x, weight, rows, scratch);
  if (x.method == Method::kBlocked) multiply_blocked(out, x, weight, rows, scratch);
  if (!weight.divisor) return;
  const Vec divisor = splat(load_one(weight.divisor));
  for (Index t = 0; t < x.tokens; ++t) {
    float* sums = out.of[t];
    for_each_vector(rows.size,
                    [&](Index i, Index n) { store(sums + i, load(sums + i, n) / divisor, n); });
  }
}

}  // namespace k3::K3_ISA
