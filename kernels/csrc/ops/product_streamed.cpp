// Multiplies a few tokens by a weight, where reading and decoding it is much of the cost.
//
// Weights are decoded in registers, and lanes run along the columns. A block's rows are dealt into
// streams of consecutive rows, so memory sees a few long sequential reads.
#include "ops/product.h"

namespace k3::K3_ISA {
namespace {

constexpr int kMinStreams = kRegisters == 32 ? 6 : 4, kMaxStreams = kRowUnit;
constexpr Index kChunkFloats = 5376;  // two thirds of a 32 KB L1 cache
// Weights are fetched into L2, which keeps more misses in flight than L1 does.
constexpr Index kPrefetchBytes = 2048;

// As many rows as leave registers for decoding.
template <class Format>
constexpr int tile_rows(int tokens) {
  if (tokens <= 2) return kMinStreams;
  if (kRegisters == 32) return 4;
  return tokens <= (Format::kScaleBytes ? 3 : 4) ? 3 : 2;
}

// One or two tokens wait on memory, which is fastest when a few streams run without a break. More
// would wait on their activations, so many streams take turns on a chunk of those that stays in L1.
constexpr bool takes_turns(Index tokens) { return tokens > 2; }

struct Stream {
  Row row;
  const Byte* upcoming;  // if streams take turns, what to fetch during this one
};

// Some groups of columns, for every token. `x` is the first band's first group.
struct Chunk {
  Range groups;
  const float* x;
  Index bands, band_floats;
};

using Sums = Vec[kMaxStreams];  // of one token

// The bands share the fetching, so that memory is kept evenly busy: this one's starts at `fetched`,
// and moves on by `pace` bytes with each group.
template <class Format, int Rows, int Tokens>
K3_INLINE void add_tile(Sums* sums, int first_stream, const Stream* streams, Range groups,
                        const float* x, Index fetched, Index pace) {
  streams += first_stream;
  Row rows[Rows];
  Vec tile[Rows][Tokens];
  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = streams[r].row;
    K3_UNROLL for (int t = 0; t < Tokens; ++t) tile[r][t] = sums[t][first_stream + r];
  }

  for (Index group = groups.start; group < groups.end(); ++group, x += Tokens * Format::kWords) {
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      K3_UNROLL for (Index line = 0; line < Format::kGroupBytes; line += kCacheLine) {
        if constexpr (takes_turns(Tokens)) {
          prefetch_to_l2(streams[r].upcoming, fetched + line);
        } else {
          prefetch_to_l2(rows[r].values, group * Format::kGroupBytes + line + kPrefetchBytes);
        }
      }
    }
    fetched += pace;

    // Where a group's parts share their decoding, it pays to finish one row at a time.
    constexpr int kTogether = Format::kSharesDecoding && kRegisters == 16 ? 1 : Rows;
    K3_UNROLL for (int first = 0; first < Rows; first += kTogether) {
      K3_UNROLL for (int part = 0; part < Format::kParts; ++part) {
        Vec weights[kTogether];
        K3_UNROLL for (int r = 0; r < kTogether; ++r) {
          weights[r] = Format::decode(rows[first + r], group, part);
        }
        K3_UNROLL for (int t = 0; t < Tokens; ++t) {
          const float* source = x + t * Format::kWords + part * kLanes;
          if constexpr (kTogether == 1 && Tokens > 1) {
            add_product_from(tile[first][t], weights[0], source);
          } else {
            const Vec inputs = load(source);
            K3_UNROLL for (int r = 0; r < kTogether; ++r) {
              add_product<Format::kPaired>(tile[first + r][t], weights[r], inputs);
            }
          }
        }
      }
    }
  }

  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    K3_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][first_stream + r] = tile[r][t];
  }
}

// A tile's weights meet every band at once. Rows often lie a multiple of 4 KB apart, and then L1
// could not hold all the streams.
template <class Format, int Tokens>
__attribute__((noinline)) void add_chunk(Sums* sums, const Stream* streams, const Chunk& chunk) {
  constexpr int kRows = tile_rows<Format>(Tokens);
  constexpr int kStreams = takes_turns(Tokens) ? kMaxStreams : kMinStreams;
  static_assert(kStreams % kRows == 0);
  const Index pace = ceil_div(Format::kGroupBytes, chunk.bands);
  for (int stream = 0; stream < kStreams; stream += kRows) {
    for (Index band = 0; band < chunk.bands; ++band) {
      add_tile<Format, kRows, Tokens>(sums + band * Tokens, stream, streams, chunk.groups,
                                      chunk.x + band * chunk.band_floats,
                                      band * pace * chunk.groups.size, pace);
    }
  }
}

// Streams that take turns fetch for the one whose turn comes half a round later.
template <class Format>
K3_INLINE void look_ahead(Stream* streams, Range groups) {
  K3_UNROLL for (int s = 0; s < kMaxStreams; ++s) {
    const int later = s + kMaxStreams / 2;
    const Index group = later < kMaxStreams ? groups.start : groups.end();
    streams[s].upcoming =
        beyond(streams[later % kMaxStreams].row.values, group * Format::kGroupBytes);
  }
}

template <class Format>
void multiply_as(Product& out, const PackedTokens& x, const Matrix& weight, Range rows) {
  constexpr decltype(&add_chunk<Format, 1>) kByBand[kMaxBand] = {
      add_chunk<Format, 1>, add_chunk<Format, 2>, add_chunk<Format, 3>,
      add_chunk<Format, 4>, add_chunk<Format, 5>, add_chunk<Format, 6>};
  constexpr Index kWords = Format::kWords;
  const auto add = kByBand[x.band - 1];
  const int count = takes_turns(x.tokens) ? kMaxStreams : kMinStreams;
  const Index run = ceil_div(rows.size, count), groups = whole_groups<Format>(x.columns);
  const Index bands = x.bands(), band_floats = x.words() * x.band;
  const Index limit = takes_turns(x.tokens) ? kChunkFloats / kWords / (bands * x.band) : x.groups();
  const Index chunk = groups ? ceil_div(groups, ceil_div(groups, limit)) : 0;

  for (Index row = 0; row < rows.size; row += run) {
    prefetch_groups<Format>(weight.row(rows.start + row), 0, kPrefetchBytes / Format::kGroupBytes);
  }
  for (Index step = 0; step < run; ++step) {
    Stream streams[kMaxStreams];
    // A stream that has run out repeats the last row, and its sums go unused.
    for (int s = 0; s < count; ++s) {
      streams[s].row = weight.row(rows.start + min(s * run + step, rows.size - 1));
      if (Format::kScaleBytes && s * run + step + 1 < rows.size) {
        prefetch_bytes(streams[s].row.scales + weight.scale_stride, groups * Format::kScaleBytes);
      }
    }
    Sums sums[kMaxStreamedTokens];
    __builtin_memset(sums, 0, bands * x.band * sizeof(Sums));

    for (Index group = 0; group < groups; group += chunk) {
      const Range part = {group, min(chunk, groups - group)};
      if (takes_turns(x.tokens)) look_ahead<Format>(streams, part);
      add(sums, streams, {part, x.band_at(group * kWords, 0), bands, band_floats});
    }
    if (groups < x.groups()) {
      Remainder<Format> remainders[kMaxStreams];
      for (int s = 0; s < count; ++s) {
        streams[s] = {remainders[s].copy(streams[s].row, x.columns), remainders[s].values};
      }
      add(sums, streams, {{0, 1}, x.band_at(groups * kWords, 0), bands, band_floats});
    }

    for (Index t = 0; t < x.tokens; ++t) {
      for (int s = 0; s < count; s += 4) {
        const Quad totals = sum_four(sums[t] + s);
        for (int i = 0; i < min(4, count - s); ++i) out.of[t][(s + i) * run + step] = totals[i];
      }
    }
  }
}

}  // namespace

void multiply_streamed(Product& out, const PackedTokens& x, const Matrix& weight, Range rows) {
  with_format(x.weight_dtype, x.paired,
              [&](auto format) { multiply_as<decltype(format)>(out, x, weight, rows); });
}

}  // namespace k3::K3_ISA
