// Multiplies 4-bit weights by activations that are rounded to 8 bits, as linear/int4.py specifies.
//
// Each lane takes one group of a span, so it can add the group's 32 products as integers, and scale
// them once. A row's span is decoded into registers, and meets a band of tokens there. Sums are
// added in one order for any number of tokens, so a token's bits never depend on the others.
#include "ops/product.h"
#include "ops/span.h"

namespace k3::K3_ISA {
namespace {

constexpr int kRows = kRegisters / 16;  // that are in registers at once
constexpr Index kStreams = 8;
constexpr Index kBand = 256 / kLanes;  // its tokens and sums take about half of a 32 KB L1 cache
constexpr Index kGroupBytes = kGroup / 2, kSpanBytes = kLanes * kGroupBytes;
constexpr Index kSpansAhead = 512 / kSpanBytes;
constexpr float kLargestByte = 127, kLargestFactor = 16384;
constexpr std::uint32_t kEveryByte = 0x01010101;

// One token's span. A lane of values[2j] has the even columns of its group's j-th eight, and
// values[2j + 1] the odd ones, as the nibbles of a weight come apart.
struct TokenSpan {
  Bits values[8];
  Bits factor;  // each group's step, in units of the token's scale
  Bits offset;  // makes up for weights that are unsigned
};
static_assert(sizeof(TokenSpan) == kIntegerSpanWords * sizeof(float));

struct Int4Span {
  static constexpr Index kScaleBytes = 2;
  Bits levels[8];
  Vec step, zero;

  // The weight, with the arrays that a span reads as its `values` and `scales`.
  static K3_INLINE Matrix arrays_of(const Matrix& weight) {
    return {weight.values, weight.stride, weight.zeros, weight.zero_stride};
  }

  static K3_INLINE Bits level_of(Bits codes) { return codes; }

  K3_INLINE void read_scales(const Byte* source) {
    const Bits words = to_lanes(widen_u16(source));
    step = to_floats(words >> 7);
    zero = step * to_floats(words & 127);
  }

  static K3_INLINE Bits offset_of(const TokenSpan& x) {
    Bits total = {};
    for (const Bits values : x.values) total = add_dots(total, kEveryByte + Bits{}, values);
    return Bits(scale_dots(total, x.factor) / -8);
  }

  static K3_INLINE Bits first_dots(const TokenSpan&) { return Bits{}; }

  K3_INLINE Vec add(Vec sum, Vec dots, const TokenSpan& x) const {
    return fma(step, dots, fma(zero, Vec(x.offset), sum));
  }

  static K3_INLINE float scale_of(const Matrix& weight, Index row) {
    return 8 * load_one(reinterpret_cast<const float*>(weight.row(row).scales));
  }
};

// A format as a checkpoint stores it: weight = (level - Zero) · scale.
template <Byte Zero>
struct StoredSpan {
  Bits levels[8];
  Vec scale;

  static K3_INLINE Matrix arrays_of(const Matrix& weight) { return weight; }

  // Without this head start, a total would not fit in 16 bits.
  static K3_INLINE Bits offset_of(const TokenSpan& x) {
    Bits total = {};
    for (const Bits values : x.values) {
      total = add_dots(total, Zero * kEveryByte + Bits{}, Bits(-Bytes(values)));
    }
    return total;
  }

  static K3_INLINE Bits first_dots(const TokenSpan& x) { return x.offset; }

  K3_INLINE Vec add(Vec sum, Vec dots, const TokenSpan&) const { return fma(scale, dots, sum); }
};

struct Mxfp4Span : StoredSpan<kMxfp4Zero> {
  static constexpr Index kScaleBytes = 1;

  static K3_INLINE Bits level_of(Bits codes) { return mxfp4_levels(codes); }

  K3_INLINE void read_scales(const Byte* source) { scale = Vec(to_lanes(widen_u8(source)) << 23); }

  static K3_INLINE float scale_of(const Matrix&, Index) { return 0.5f; }
};

// Symmetric, with a bf16 scale for each 32 columns.
struct StoredInt4Span : StoredSpan<8> {
  static constexpr Index kScaleBytes = 2;

  static K3_INLINE Bits level_of(Bits codes) { return codes; }

  K3_INLINE void read_scales(const Byte* source) { scale = Vec(to_lanes(widen_u16(source)) << 16); }

  static K3_INLINE float scale_of(const Matrix&, Index) { return 1; }
};

// The packed tokens are [span][token], and then each token's scale.
class Layout {
 public:
  explicit Layout(const PackedTokens& x) : x_(x), groups_(x.groups()), spans_(x.spans()) {}

  Index spans() const { return spans_; }

  // The last span starts early, so as to end with the row. Its tokens are zero where it overlaps.
  Index first_group(Index span) const { return max(0, min(span * kLanes, groups_ - kLanes)); }

  TokenSpan* at(Index span, Index token) const {
    return reinterpret_cast<TokenSpan*>(x_.data) + span * x_.tokens + token;
  }

  float& scale(Index token) const { return reinterpret_cast<float*>(at(spans_, 0))[token]; }

 private:
  const PackedTokens& x_;
  Index groups_, spans_;
};

K3_INLINE void round_span(TokenSpan& target, Vec (&columns)[kGroup], float divisor) {
  Vec peak = {};
  for (Vec& column : columns) {
    column /= divisor;
    peak = max(peak, Vec(Bits(column) & 0x7fffffff));
  }
  const Bits factor = Bits(__builtin_convertvector(peak * kLargestFactor, Ints)) + 1;
  const Vec gain = kLargestByte * kLargestFactor / to_floats(factor);
  target.factor = factor | factor << 16;
  for (int v = 0; v < 8; ++v) {
    Bits bytes = {};
    for (int i = 0; i < 4; ++i) {
      bytes |= (Bits(columns[v / 2 * 8 + 2 * i + v % 2] * gain + kRounder) & 0xff) << 8 * i;
    }
    target.values[v] = bytes;
  }
}

template <class Span>
K3_INLINE void decode(Span& span, const Byte* codes, const Byte* scales) {
  Bits words[4];
  K3_UNROLL for (int j = 0; j < 4; ++j) words[j] = load_bits(codes + j * sizeof(Bits));
  transpose(words);
  K3_UNROLL for (int j = 0; j < 4; ++j) {
    span.levels[2 * j] = Span::level_of(words[j] & 15 * kEveryByte);
    span.levels[2 * j + 1] = Span::level_of(words[j] >> 4 & 15 * kEveryByte);
  }
  span.read_scales(scales);
}

// Adds each row's span times one token's to that row's sum. The rows' chains of sums interleave.
template <int Rows, class Span>
K3_INLINE void add_products(Vec* sums, const Span* weights, const TokenSpan& x) {
  Bits dots[Rows];
  K3_UNROLL for (int r = 0; r < Rows; ++r) dots[r] = Span::first_dots(x);
  K3_UNROLL for (int v = 0; v < 8; ++v) {
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      dots[r] = pinned(add_dots(dots[r], weights[r].levels[v], x.values[v]));
    }
  }
  Vec totals[Rows];
  K3_UNROLL for (int r = 0; r < Rows; ++r) {
    totals[r] = weights[r].add(sums[r], scale_dots(dots[r], x.factor), x);
  }
  K3_UNROLL for (int r = 0; r < Rows; ++r) sums[r] = totals[r];
}

using Sums = Vec[kStreams];  // of one token

// Where a stream is, from the start of its row.
struct Place {
  Index values, scales;
};

// Adds one span of each stream's row to the sums of a band of tokens.
template <class Span>
__attribute__((noinline)) void add_span(Sums* sums, const Row* rows, Index streams, Place place,
                                        Place ahead, const TokenSpan* x, Index tokens) {
  for (Index s = 0; s < streams; s += kRows) {
    Span weights[kRows];
    K3_UNROLL for (int r = 0; r < kRows; ++r) {
      const Row row = rows[s + r];
      const Byte* upcoming = pinned(beyond(row.values, ahead.values));
      K3_UNROLL for (Index line = 0; line < kSpanBytes; line += kCacheLine) {
        prefetch(upcoming, line);
      }
      prefetch(row.scales, ahead.scales + kCacheLine);
      decode(weights[r], pinned(row.values + place.values), row.scales + place.scales);
    }
    for (Index t = 0; t < tokens; ++t) add_products<kRows>(sums[t] + s, weights, x[t]);
  }
}

// A copy of a row that is shorter than a span, filled up with zeros.
template <class Span>
struct ShortRow {
  Byte values[kSpanBytes], scales[kLanes * Span::kScaleBytes];

  Row copy(Row row, Index groups) {
    *this = {};
    __builtin_memcpy(values, row.values, groups * kGroupBytes);
    __builtin_memcpy(scales, row.scales, groups * Span::kScaleBytes);
    return {values, scales};
  }
};

// A block's rows are dealt into streams of consecutive rows, as in the streamed product.
template <class Span>
void multiply_band(Product& out, const PackedTokens& x, Range band, const Matrix& weight,
                   Range block) {
  const Layout layout(x);
  const Matrix arrays = Span::arrays_of(weight);
  const Index run = ceil_div(block.size, kStreams), spans = layout.spans();
  const Index streams = round_up(ceil_div(block.size, run), kRows);
  const auto place_of = [&](Index rows_on, Index span) {
    const Index group = layout.first_group(span);
    return Place{rows_on * arrays.stride + group * kGroupBytes,
                 rows_on * arrays.scale_stride + group * Span::kScaleBytes};
  };

  for (Index step = 0; step < run; ++step) {
    Row rows[kStreams];
    ShortRow<Span> copies[kStreams];
    // A stream that has run out repeats the last row, and its sums go unused.
    for (Index s = 0; s < streams; ++s) {
      rows[s] = arrays.row(block.start + min(s * run + step, block.size - 1));
      if (x.groups() < kLanes) rows[s] = copies[s].copy(rows[s], x.groups());
    }
    Sums sums[kBand];
    __builtin_memset(sums, 0, band.size * sizeof(Sums));

    Index rows_on = kSpansAhead / spans, later = kSpansAhead % spans;
    for (Index span = 0; span < spans; ++span) {
      add_span<Span>(sums, rows, streams, place_of(0, span), place_of(rows_on, later),
                     layout.at(span, band.start), band.size);
      if (++later == spans) later = 0, ++rows_on;
    }

    for (Index s = 0; s < streams; s += 4) {
      Quad scales = {};
      const Index count = min(4, ceil_div(block.size - step, run) - s);
      for (Index i = 0; i < count; ++i) {
        scales[i] = Span::scale_of(weight, block.start + (s + i) * run + step);
      }
      for (Index t = 0; t < band.size; ++t) {
        const Quad totals = sum_four(sums[t] + s) * layout.scale(band.start + t) * scales;
        for (Index i = 0; i < count; ++i) out.of[band.start + t][(s + i) * run + step] = totals[i];
      }
    }
  }
}

// One token waits on memory alone. So its sums stay in registers, and a few streams run without a
// break and fetch far ahead, which is a third faster on Zen 5.
template <class Span>
void multiply_one_token(Product& out, const PackedTokens& x, const Matrix& weight, Range block) {
  constexpr int kFewStreams = 4;
  constexpr Index kValuesAhead = 2048;
  constexpr Index kScalesAhead = kValuesAhead / kGroupBytes * Span::kScaleBytes + kCacheLine;
  const Layout layout(x);
  const Matrix arrays = Span::arrays_of(weight);
  const Index values_ahead = fetch_distance(kValuesAhead, x.groups() * kGroupBytes, arrays.stride);
  const Index scales_ahead =
      fetch_distance(kScalesAhead, x.groups() * Span::kScaleBytes, arrays.scale_stride);
  const TokenSpan* token = layout.at(0, 0);
  const Index run = ceil_div(block.size, kFewStreams);
  // A stream that has run out repeats the last row.
  const auto row_of = [&](int stream, Index step) {
    return min(stream * run + step, block.size - 1);
  };
  for (int s = 0; s < kFewStreams; ++s) {
    const Row first = arrays.row(block.start + row_of(s, 0));
    prefetch_bytes(first.scales, kScalesAhead);
    prefetch_bytes(first.values, kValuesAhead);
  }

  for (Index step = 0; step < run; ++step) {
    Row rows[kFewStreams];
    Vec sums[kFewStreams] = {};
    K3_UNROLL for (int s = 0; s < kFewStreams; ++s) {
      rows[s] = arrays.row(block.start + row_of(s, step));
    }
    for (Index span = 0; span < layout.spans(); ++span) {
      const Index group = layout.first_group(span);
      K3_UNROLL for (int s = 0; s < kFewStreams; ++s) {
        const Byte* values = pinned(rows[s].values + group * kGroupBytes);
        const Byte* scales = rows[s].scales + group * Span::kScaleBytes;
        K3_UNROLL for (Index line = 0; line < kSpanBytes; line += kCacheLine) {
          prefetch(values, values_ahead + line);
        }
        prefetch(scales, scales_ahead);
        Span weights;
        decode(weights, values, scales);
        add_products<1>(sums + s, &weights, token[span]);
      }
    }
    const Quad totals = sum_four(sums) * layout.scale(0);
    for (int s = 0; s < kFewStreams; ++s) {
      const Index row = row_of(s, step);
      out.of[0][row] = totals[s] * Span::scale_of(weight, block.start + row);
    }
  }
}

template <class Body>
K3_INLINE void with_span(const PackedTokens& x, Body body) {
  if (x.encoding == Encoding::kIntegerMxfp4) return body(Mxfp4Span{});
  x.encoding == Encoding::kIntegerInt4 ? body(StoredInt4Span{}) : body(Int4Span{});
}

}  // namespace

void round_token(const PackedTokens& x, Index token, const void* row, Dtype dtype) {
  const Layout layout(x);
  const float peak = largest_magnitude(row, dtype, x.columns);
  layout.scale(token) = peak / (kLargestByte * kLargestFactor);

  for (Index span = 0; span < layout.spans(); ++span) {
    const Index start = span * kSpan, overlap = start - layout.first_group(span) * kGroup;
    Vec columns[kGroup];
    read_span(columns, row, dtype, {start, min(kSpan, x.columns - start)}, overlap);
    TokenSpan& target = *layout.at(span, token);
    round_span(target, columns, peak > 0 ? peak : 1);
    with_span(x, [&](auto format) { target.offset = decltype(format)::offset_of(target); });
  }
}

void multiply_integers(Product& out, const PackedTokens& x, const Matrix& weight, Range rows) {
  const Partition bands(x.tokens, 1, kBand);
  with_span(x, [&](auto format) {
    using Span = decltype(format);
    if (x.tokens == 1 && x.groups() >= kLanes) {
      return multiply_one_token<Span>(out, x, weight, rows);
    }
    for (Index b = 0; b < bands.size(); ++b) multiply_band<Span>(out, x, bands[b], weight, rows);
  });
}

}  // namespace k3::K3_ISA
