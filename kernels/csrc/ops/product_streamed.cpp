// The product for a few tokens, where reading the weights is most of the cost.
//
// Weights are decoded in registers, and lanes run along the columns. A block's rows are dealt into
// kStreams runs of consecutive rows, so memory sees that many long sequential reads.
#include "ops/product.h"

namespace k3::K3_ISA {
namespace {

constexpr int kStreams = kRowUnit;
constexpr int kTileTokens = 4;
constexpr Index kChunkFloats =
    4096;  // the activations that stay in L1 while the streams take turns
constexpr Index kPrefetchBytes = 1024;

// As many rows as leave registers for decoding.
template <class Format>
constexpr int tile_rows(int tokens) {
  if (kRegisters == 32) return tokens <= 2 ? 6 : 4;
  if (Format::kScaled) return tokens == 1 ? 4 : 2;
  return tokens == 1 ? 6 : tokens == 2 ? 4 : 3;
}

using Sums = Vec[kStreams];  // of one token

template <class Format, int Rows, int Tokens>
K3_INLINE void add_tile(Sums* sums, int stream, const Row* streams, Range groups, const float* x,
                        Index x_stride) {
  Row rows[Rows];
  Vec tile[Rows][Tokens];
  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = streams[stream + r];
    K3_UNROLL for (int t = 0; t < Tokens; ++t) tile[r][t] = sums[t][stream + r];
  }

  for (Index group = groups.start; group < groups.end(); ++group, x += x_stride) {
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      K3_UNROLL for (Index line = 0; line < Format::kGroupBytes; line += kCacheLine) {
        prefetch(rows[r].values, group * Format::kGroupBytes + line + kPrefetchBytes);
      }
    }
    // A scaled group's parts share their decoding, so there it pays to finish one row at a time.
    constexpr int kTogether = Format::kScaled && Tokens <= 2 ? 1 : Rows;
    K3_UNROLL for (int first = 0; first < Rows; first += kTogether) {
      K3_UNROLL for (int part = 0; part < kParts; ++part) {
        Vec weights[kTogether];
        K3_UNROLL for (int r = 0; r < kTogether; ++r) {
          weights[r] = Format::decode(rows[first + r], group, part);
        }
        K3_UNROLL for (int t = 0; t < Tokens; ++t) {
          Vec inputs = load(x + t * kGroup + part * kLanes);
          if (kTogether > 1) inputs = in_register(inputs);
          K3_UNROLL for (int r = 0; r < kTogether; ++r) {
            tile[first + r][t] = fma(weights[r], inputs, tile[first + r][t]);
          }
        }
      }
    }
  }

  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    K3_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][stream + r] = tile[r][t];
  }
}

template <class Format, int Tokens>
__attribute__((noinline)) void add_tokens(Sums* sums, const Row* streams, Range groups,
                                          const float* x, Index x_stride) {
  constexpr int kRows = tile_rows<Format>(Tokens);
  static_assert(kStreams % kRows == 0);
  for (int stream = 0; stream < kStreams; stream += kRows) {
    add_tile<Format, kRows, Tokens>(sums, stream, streams, groups, x, x_stride);
  }
}

// `x` points at the activations for the first of the groups.
template <class Format>
void add_chunk(Sums* sums, const Row* streams, Range groups, const float* x, Index tokens) {
  constexpr decltype(&add_tokens<Format, 1>) kByTokens[kTileTokens] = {
      add_tokens<Format, 1>, add_tokens<Format, 2>, add_tokens<Format, 3>, add_tokens<Format, 4>};
  for (Index t = 0; t < tokens; t += kTileTokens) {
    kByTokens[min(kTileTokens, tokens - t) - 1](sums + t, streams, groups, x + t * kGroup,
                                                tokens * kGroup);
  }
}

template <class Format>
void multiply_as(Product& out, const PackedTokens& x, const Matrix& weight, Range rows) {
  const Index run = ceil_div(rows.size, kStreams);
  const Index groups = x.columns / kGroup, group_floats = x.tokens * kGroup;
  const Index chunk = kChunkFloats / group_floats;

  for (Index step = 0; step < run; ++step) {
    // A stream that has run out repeats the last row, and its sums go unused.
    Row streams[kStreams];
    for (int s = 0; s < kStreams; ++s) {
      streams[s] = weight.row(rows.start + min(s * run + step, rows.size - 1));
      if (Format::kScaled && s * run + step + 1 < rows.size) {
        prefetch_bytes(streams[s].scales + weight.scale_stride, groups);
      }
    }
    Sums sums[kMaxStreamedTokens];
    __builtin_memset(sums, 0, x.tokens * sizeof(Sums));

    for (Index group = 0; group < groups; group += chunk) {
      add_chunk<Format>(sums, streams, {group, min(chunk, groups - group)},
                        x.data + group * group_floats, x.tokens);
    }
    if (groups < x.groups()) {
      Remainder<Format> remainders[kStreams];
      for (int s = 0; s < kStreams; ++s) streams[s] = remainders[s].copy(streams[s], x.columns);
      add_chunk<Format>(sums, streams, {0, 1}, x.data + groups * group_floats, x.tokens);
    }

    for (Index t = 0; t < x.tokens; ++t) {
      for (int s = 0; s < kStreams; s += 4) {
        const Quad totals = sum_four(sums[t] + s);
        K3_UNROLL for (int i = 0; i < 4; ++i) out.of[t][(s + i) * run + step] = totals[i];
      }
    }
  }
}

}  // namespace

void multiply_streamed(Product& out, const PackedTokens& x, const Matrix& weight, Range rows) {
  with_format(x.weight_dtype,
              [&](auto format) { multiply_as<decltype(format)>(out, x, weight, rows); });
}

}  // namespace k3::K3_ISA
