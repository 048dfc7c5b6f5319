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
constexpr Index kShortTurnBytes = 512, kNearBytes = 256;

// With one token, four-bit weights wait on the count of instructions. So they go a cache line at a
// time, which needs a quarter of the prefetches and of the arithmetic on addresses.
constexpr Index kLineGroups = 4;
template <class Format>
constexpr bool kGoesByLines =
    kLanes == 16 && Format::kRowsMove && Format::kGroupBytes * kLineGroups == kCacheLine;

// As many rows as leave registers for decoding.
template <class Format>
constexpr int tile_rows(int tokens) {
  if (tokens == 1 && kGoesByLines<Format>) return 4;  // each takes two registers for addresses
  if (tokens <= 2) return kMinStreams;
  if (kRegisters == 32) return 4;
  return tokens <= (Format::kScaleBytes ? 3 : 4) ? 3 : 2;
}

// Skylake and Cascade Lake read a tenth faster if they fetch straight into L1, and less far ahead.
constexpr Index kSkylakeBytes = 768;

K3_INLINE bool is_skylake() {
#ifdef __AVX512F__
  return !__builtin_cpu_supports("avx512vbmi");
#else
  return false;
#endif
}

// How the streams share the thread.
enum class Sharing {
  // One or two tokens wait on memory, which is fastest when a few streams run without a break.
  kUnbroken,
  // With 16 registers, one band needs about as long for its arithmetic as for its weights, so
  // neither may wait for the other. Few streams take short turns, which the CPU's own prefetcher
  // can follow, and weights are fetched on from L2 into L1.
  kShortTurns,
  // More tokens would wait on their activations, so many streams share a chunk of those in L1.
  kLongTurns,
};

constexpr Sharing sharing_for(Index band, Index bands) {
  if (band <= 2) return Sharing::kUnbroken;
  return kRegisters == 16 && bands == 1 ? Sharing::kShortTurns : Sharing::kLongTurns;
}

template <class Format>
constexpr int stream_count(Sharing sharing, Index band) {
  if (sharing == Sharing::kShortTurns) return 2 * tile_rows<Format>(band);
  return sharing == Sharing::kLongTurns ? kMaxStreams : tile_rows<Format>(band);
}

// The most groups in one turn.
template <class Format>
Index longest_turn(Sharing sharing, const PackedTokens& x) {
  if (sharing == Sharing::kShortTurns) return kShortTurnBytes / Format::kGroupBytes;
  if (sharing == Sharing::kUnbroken) return x.groups();
  return kChunkFloats / Format::kWords / (x.bands() * x.band);
}

struct Stream {
  Row row;
  const Byte* upcoming;  // if streams take turns, what to fetch during this one
};

// Some groups of columns, for every token. `x` is the first band's first group.
struct Chunk {
  Range groups;
  const float* x;
  Index bands, band_floats;
  Index ahead;  // how far an unbroken stream fetches, in bytes
};

using Sums = Vec[kMaxStreams];  // of one token

template <class Format, int Rows, int Tokens>
K3_INLINE void add_group(Vec (&tile)[Rows][Tokens], const Row* rows, Index group, const float* x) {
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

// The bands share the fetching, so that memory is kept evenly busy: this one's starts at `fetched`,
// and moves on by `pace` bytes with each group.
template <class Format, int Rows, int Tokens, Sharing How>
K3_INLINE void add_tile(Sums* sums, int first_stream, const Stream* streams, Range groups,
                        const float* x, Index ahead, Index fetched, Index pace) {
  streams += first_stream;
  Row rows[Rows];
  Vec tile[Rows][Tokens];
  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    rows[r] = streams[r].row;
    K3_UNROLL for (int t = 0; t < Tokens; ++t) tile[r][t] = sums[t][first_stream + r];
  }

  Index group = groups.start;
  if constexpr (Tokens == 1 && kGoesByLines<Format>) {
    for (; group + kLineGroups <= groups.end(); group += kLineGroups) {
      Index value_bytes = group * Format::kGroupBytes, scale_bytes = group * Format::kScaleBytes;
      asm("" : "+r"(value_bytes), "+r"(scale_bytes));  // or GCC keeps more pointers than registers
      Row lines[Rows];
      K3_UNROLL for (int r = 0; r < Rows; ++r) {
        lines[r] = {rows[r].values + value_bytes, rows[r].scales + scale_bytes};
        prefetch_to_l2(lines[r].values, ahead);
      }
      K3_UNROLL for (int i = 0; i < kLineGroups; ++i, x += Format::kWords) {
        add_group<Format>(tile, lines, i, x);
      }
    }
  }
  for (; group < groups.end(); ++group, x += Tokens * Format::kWords) {
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      K3_UNROLL for (Index line = 0; line < Format::kGroupBytes; line += kCacheLine) {
        const Index here = group * Format::kGroupBytes + line;
        if constexpr (How == Sharing::kUnbroken) {
          if (!Format::kScaleBytes && is_skylake()) {
            prefetch(rows[r].values, here + kSkylakeBytes);
          } else {
            prefetch_to_l2(rows[r].values, here + ahead);
          }
        } else {
          prefetch_to_l2(streams[r].upcoming, fetched + line);
        }
        if constexpr (How == Sharing::kShortTurns && !Format::kScaleBytes) {
          prefetch(rows[r].values, here + kNearBytes);
        }
      }
    }
    fetched += pace;

    add_group<Format>(tile, rows, group, x);
  }

  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    K3_UNROLL for (int t = 0; t < Tokens; ++t) sums[t][first_stream + r] = tile[r][t];
  }
}

// A tile's weights meet every band at once. Rows often lie a multiple of 4 KB apart, and then L1
// could not hold all the streams.
template <class Format, int Tokens, Sharing How>
__attribute__((noinline)) void add_chunk(Sums* sums, const Stream* streams, const Chunk& chunk) {
  constexpr int kRows = tile_rows<Format>(Tokens);
  constexpr int kStreams = stream_count<Format>(How, Tokens);
  static_assert(kStreams % kRows == 0);
  const Index bands = How == Sharing::kLongTurns ? chunk.bands : 1;
  const Index pace = ceil_div(Format::kGroupBytes, bands);
  for (int stream = 0; stream < kStreams; stream += kRows) {
    for (Index band = 0; band < bands; ++band) {
      add_tile<Format, kRows, Tokens, How>(sums + band * Tokens, stream, streams, chunk.groups,
                                           chunk.x + band * chunk.band_floats, chunk.ahead,
                                           band * pace * chunk.groups.size, pace);
    }
  }
}

// Returns the `add_chunk` for these tokens. Only bands of four or more come several at a time.
template <class Format, int Tokens>
auto chunk_adder(const PackedTokens& x) {
  if constexpr (Tokens > 1) {
    if (x.band < Tokens) return chunk_adder<Format, Tokens - 1>(x);
  }
  if constexpr (Tokens >= 4) {
    if (x.bands() > 1) return &add_chunk<Format, Tokens, sharing_for(Tokens, 2)>;
  }
  return &add_chunk<Format, Tokens, sharing_for(Tokens, 1)>;
}

// In a short turn, a stream fetches for its own next one. In a long turn, it fetches for the stream
// whose turn comes half a round later.
template <class Format>
K3_INLINE void look_ahead(Sharing sharing, Stream* streams, int count, Range groups) {
  if (sharing == Sharing::kShortTurns) {
    for (int s = 0; s < count; ++s) {
      streams[s].upcoming = beyond(streams[s].row.values, groups.end() * Format::kGroupBytes);
    }
  }
  if (sharing != Sharing::kLongTurns) return;
  K3_UNROLL for (int s = 0; s < kMaxStreams; ++s) {
    const int later = s + kMaxStreams / 2;
    const Index group = later < kMaxStreams ? groups.start : groups.end();
    streams[s].upcoming =
        beyond(streams[later % kMaxStreams].row.values, group * Format::kGroupBytes);
  }
}

template <class Format, int MostTokens>
void multiply_as(Product& out, const PackedTokens& x, const Matrix& weight, Range rows) {
  constexpr Index kWords = Format::kWords;
  const auto add = chunk_adder<Format, MostTokens>(x);
  const Sharing sharing = sharing_for(x.band, x.bands());
  const int count = stream_count<Format>(sharing, x.band);
  const Index run = ceil_div(rows.size, count), groups = whole_groups<Format>(x.columns);
  const Index bands = x.bands(), band_floats = x.words() * x.band;
  const Index limit = min(longest_turn<Format>(sharing, x), Format::kMaxRun);
  const Index unit = x.tokens == 1 ? kLineGroups : 1;
  const Index chunk = groups ? round_up(ceil_div(groups, ceil_div(groups, limit)), unit) : 0;
  const Index scale_bytes = min(weight.scale_stride, groups * Format::kScaleBytes);
  const Index ahead = fetch_distance(kPrefetchBytes, groups * Format::kGroupBytes, weight.stride);

  for (Index row = 0; row < rows.size; row += run) {
    prefetch_groups<Format>(weight.row(rows.start + row), 0, kPrefetchBytes / Format::kGroupBytes);
  }
  typename Format::Reader readers[kMaxStreams];
  for (Index step = 0; step < run; ++step) {
    Stream streams[kMaxStreams];
    // A stream that has run out repeats the last row, and its sums go unused.
    const auto row_of = [&](int s) { return rows.start + min(s * run + step, rows.size - 1); };
    for (int s = 0; s < count; ++s) {
      streams[s].row = weight.row(row_of(s));
      if (Format::kScaleBytes && s * run + step + 1 < rows.size) {
        prefetch_bytes(streams[s].row.scales + weight.scale_stride, scale_bytes);
      }
    }
    Sums sums[kMaxStreamedTokens];
    __builtin_memset(sums, 0, bands * x.band * sizeof(Sums));

    for (Index group = 0; group < groups; group += chunk) {
      const Range part = {group, min(chunk, groups - group)};
      if constexpr (Format::kScaleBytes > 0) {
        for (int s = 0; s < count; ++s) {
          streams[s].row = readers[s].open(weight, row_of(s), part.start, part.size);
        }
      }
      look_ahead<Format>(sharing, streams, count, part);
      add(sums, streams, {part, x.band_at(group * kWords, 0), bands, band_floats, ahead});
    }
    if (groups < x.groups()) {
      Remainder<Format> remainders[kMaxStreams];
      for (int s = 0; s < count; ++s) {
        streams[s] = {remainders[s].copy(streams[s].row, x.columns), remainders[s].values};
      }
      add(sums, streams, {{0, 1}, x.band_at(groups * kWords, 0), bands, band_floats, 0});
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
  with_format(x.encoding, x.paired, [&](auto format) {
    using Format = decltype(format);
    if constexpr (kLanes == 16) {
      const auto multiply_one = [&](auto variant) {
        multiply_as<decltype(variant), 1>(out, x, weight, rows);
      };
      if (x.tokens == 1 && Format::with_variant(weight, multiply_one)) return;
    }
    multiply_as<Format, Format::kStreamsOnlyOne ? 1 : kMaxBand>(out, x, weight, rows);
  });
}

}  // namespace k3::K3_ISA
