#include "ops/product.h"

namespace k3::K3_ISA {
namespace {

template <class Format>
K3_INLINE void scatter_group(float* target, Index stride, const float* values) {
  float words[kGroup];
  K3_UNROLL for (int i = 0; i < kGroup; ++i) words[i] = values[Format::column(i)];
  if constexpr (Format::kPaired) convert(reinterpret_cast<Bf16*>(words), words, kGroup);
  K3_UNROLL for (int i = 0; i < Format::kWords; ++i) target[i * stride] = words[i];
}

template <class Format, class T>
void fill_panel(const PackedTokens& x, Index panel, const TokenRows& source) {
  constexpr Index kWords = Format::kWords;
  const Index first = panel * kPanel, count = min(kPanel, x.tokens - first);
  const T* rows[kPanel];
  for (Index t = 0; t < count; ++t) rows[t] = static_cast<const T*>(source.row(first + t));

  // Tokens of zeros fill up the last band.
  const Index padded = first + count == x.tokens ? x.bands() * x.band - first : count;
  Index offsets[kPanel + kMaxBand];
  if (x.method != Method::kBlocked) {
    for (Index t = 0; t < padded; ++t) {
      offsets[t] = x.band_at(0, (first + t) / x.band) - x.data + (first + t) % x.band * kWords;
    }
  }

  for (Index column = 0, word = 0; column < x.columns; column += kGroup, word += kWords) {
    float values[kPanel][kGroup];
    const Index width = min(kGroup, x.columns - column);
    if (width < kGroup) fill_zero(values[0], kPanel * kGroup);
    for (Index t = 0; t < count; ++t) convert(values[t], rows[t] + column, width);

    if (x.method == Method::kBlocked) {
      const Index within = word % kBlockDepth;
      float* target = x.panel_at(word - within, panel) + within * kPanel;
      if (count < kPanel) fill_zero(target, kWords * kPanel);
      for (Index t = 0; t < count; ++t) scatter_group<Format>(target + t, kPanel, values[t]);
    } else {
      float* target = x.band_at(word, 0);
      for (Index t = 0; t < count; ++t) scatter_group<Format>(target + offsets[t], 1, values[t]);
      for (Index t = count; t < padded; ++t) fill_zero(target + offsets[t], kWords);
    }
  }
}

// The band that needs the least padding. Each band decodes the weights anew, so scaled formats
// prefer wide ones. For the others, four tokens make the tile with the fewest loads.
Index streamed_band(Index tokens, bool scaled) {
  if (tokens <= kMaxBand) return tokens;
  Index best = 4;
  for (Index band = 5; band <= kMaxBand; ++band) {
    if (round_up(tokens, band) < round_up(tokens, best) + scaled) best = band;
  }
  return best;
}

}  // namespace

PackedTokens PackedTokens::plan(float* data, Index tokens, Index columns, Dtype dtype,
                                Encoding encoding, bool invariant) {
  // Invariant products stay in fp32, so that all AVX-512 CPUs give the same bits.
  const bool paired = has_pairs(encoding) && !invariant && dtype == Dtype::kBfloat16;
  const auto with = [&](Method method, Index band) {
    return PackedTokens{data, tokens, columns, encoding, paired, method, band};
  };
  if (rounds_activations(encoding)) return with(Method::kInteger, 1);
  bool scaled = false, only_one = false;
  with_format(encoding, paired, [&](auto format) {
    scaled = format.kScaleBytes > 0;
    only_one = format.kStreamsOnlyOne;
  });
  if (tokens <= (scaled ? 2 * kMaxBand : kMaxStreamedTokens)) {
    if (only_one && tokens > 1) return with(Method::kBuffered, kBufferedBand);
    return with(Method::kStreamed, streamed_band(tokens, scaled));
  }
  return invariant ? with(Method::kBuffered, kBufferedBand) : with(Method::kBlocked, kPanel);
}

void PackedTokens::fill(Index panel, const TokenRows& source) const {
  if (method == Method::kInteger) return round_token(*this, panel, source.row(panel), source.dtype);
  with_format(encoding, paired, [&](auto format) {
    with_type(source.dtype, [&](auto type) {
      fill_panel<decltype(format), decltype(type)>(*this, panel, source);
    });
  });
}

}  // namespace k3::K3_ISA
