// The product for a few tokens, where reading the weights is most of the cost.
//
// Weights are decoded in registers, and lanes run along the columns. A block's rows are dealt into
// streams of consecutive rows, so memory sees a few long sequential reads.
#include "ops/product.h"

namespace k3::K3_ISA {
namespace {

constexpr int kMinStreams = 4, kMaxStreams = kRowUnit;
constexpr int kTileTokens = 4;
constexpr Index kChunkFloats = 4096;  // half of a 32 KB L1 cache
constexpr Index kPrefetchBytes = 768;

// As many rows as leave registers for decoding.
template <class Format>
constexpr int tile_rows(int tokens) {
  if (kRegisters == 32 || tokens == 1) return 4;
  if (Format::kScaled) return 2;
  return tokens == 2 ? 4 : 3;
}

// One or two tokens wait on memory, which is fastest when a few streams run without a break. More
// would wait on their activations, so many streams take turns on a chunk of those that stays in L1.
constexpr bool takes_turns(Index tokens) { return tokens > 2; }

using Sums = Vec[kMaxStreams];  // of one token

struct Streams {
  Row rows[kMaxStreams];
  int count;
};

template <class Format, int Rows, int Tokens>
K3_INLINE void add_tile(Sums* sums, int stream, const Streams& streams, Range groups,
                        const float* x, Index x_stride) {
  Row rows[Rows];
  Vec tile[Rows][Tokens];
  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = streams.rows[stream + r];
    K3_UNROLL for (int t = 0; t < Tokens; ++t) tile[r][t] = sums[t][stream + r];
  }

  for (Index group = groups.start; group < groups.end(); ++group, x += x_stride) {
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      K3_UNROLL for (Index line = 0; line < Format::kGroupBytes; line += kCacheLine) {
        prefetch(rows[r].values, group * Format::kGroupBytes + line + kPrefetchBytes);
      }
    }
    // A scaled group's parts share their decoding, so there it pays to finish one row at a time.
    constexpr int kTogether = Format::kScaled && Tokens == 1 ? 1 : Rows;
    K3_UNROLL for (int first = 0; first < Rows; first += kTogether) {
      K3_UNROLL for (int part = 0; part < kParts; ++part) {
        Vec weights[kTogether];
        K3_UNROLL for (int r = 0; r < kTogether; ++r) {
          weights[r] = Format::decode(rows[first + r], group, part);
        }
        K3_UNROLL for (int t = 0; t < Tokens; ++t) {
          const Vec inputs = load(x + t * kGroup + part * kLanes);
          K3_UNROLL for (int r = 0; r < kTogether; ++r) {
            add_product(tile[first + r][t], weights[r], inputs);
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
__attribute__((noinline)) void add_tokens(Sums* sums, const Streams& streams, Range groups,
                                          const float* x, Index x_stride) {
  constexpr int kRows = tile_rows<Format>(Tokens);
  static_assert(kMaxStreams % kRows == 0 && (takes_turns(Tokens) || kMinStreams % kRows == 0));
  for (int stream = 0; stream < streams.count; stream += kRows) {
    add_tile<Format, kRows, Tokens>(sums, stream, streams, groups, x, x_stride);
  }
}

// `x` points at the activations for the first of the groups.
template <class Format>
void add_chunk(Sums* sums, const Streams& streams, Range groups, const float* x, Index tokens) {
  constexpr decltype(&add_tokens<Format, 1>) kByTokens[kTileTokens] = {
      add_tokens<Format, 1>, add_tokens<Format, 2>, add_tokens<Format, 3>, add_tokens<Format, 4>};
  for (Index t = 0; t < tokens; t += kTileTokens) {
    kByTokens[min(kTileTokens, tokens - t) - 1](sums + t, streams, groups, x + t * kGroup,
                                                tokens * kGroup);
  }
}

template <class Format>
void multiply_as(Product& out, const PackedTokens& x, const Matrix& weight, Range rows) {
  Streams streams;
  streams.count = takes_turns(x.tokens) ? kMaxStreams : kMinStreams;
  const Index run = ceil_div(rows.size, streams.count);
  const Index groups = x.columns / kGroup, group_floats = x.tokens * kGroup;
  const Index chunk = takes_turns(x.tokens) ? kChunkFloats / group_floats : groups;

  for (Index step = 0; step < run; ++step) {
    // A stream that has run out repeats the last row, and its sums go unused.
    for (int s = 0; s < streams.count; ++s) {
      streams.rows[s] = weight.row(rows.start + min(s * run + step, rows.size - 1));
      if (Format::kScaled && s * run + step + 1 < rows.size) {
        prefetch_bytes(streams.rows[s].scales + weight.scale_stride, groups);
      }
    }
    Sums sums[kMaxStreamedTokens];
    __builtin_memset(sums, 0, x.tokens * sizeof(Sums));

    for (Index group = 0; group < groups; group += chunk) {
      add_chunk<Format>(sums, streams, {group, min(chunk, groups - group)},
                        x.data + group * group_floats, x.tokens);
    }
    if (groups < x.groups()) {
      Remainder<Format> remainders[kMaxStreams];
      for (int s = 0; s < streams.count; ++s) {
        streams.rows[s] = remainders[s].copy(streams.rows[s], x.columns);
      }
      add_chunk<Format>(sums, streams, {0, 1}, x.data + groups * group_floats, x.tokens);
    }

    for (Index t = 0; t < x.tokens; ++t) {
      for (int s = 0; s < streams.count; s += 4) {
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
