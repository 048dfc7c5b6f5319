#include "ops/product.h"

namespace k3::K3_ISA {
namespace {

template <class Format>
K3_INLINE void scatter_group(float* target, Index stride, const float* values) {
  K3_UNROLL for (int i = 0; i < kGroup; ++i) {
    target[i * stride] = values[Format::column(i / kLanes, i % kLanes)];
  }
}

template <class Format, class T>
void fill_panel(const PackedTokens& x, Index panel, const TokenRows& source) {
  const Index first = panel * kPanel, count = min(kPanel, x.tokens - first);
  const T* rows[kPanel];
  for (Index t = 0; t < count; ++t) {
    const Index row = source.index ? source.index[first + t] : first + t;
    rows[t] =
        reinterpret_cast<const T*>(static_cast<const Byte*>(source.data) + row * source.stride);
  }

  for (Index column = 0; column < x.columns; column += kGroup) {
    float values[kPanel][kGroup];
    const Index width = min(kGroup, x.columns - column);
    if (width < kGroup) fill_zero(values[0], kPanel * kGroup);
    for (Index t = 0; t < count; ++t) convert(values[t], rows[t] + column, width);

    if (x.streamed()) {
      float* target = x.data + column * x.tokens + first * kGroup;
      for (Index t = 0; t < count; ++t) scatter_group<Format>(target + t * kGroup, 1, values[t]);
    } else {
      const Index within = column % kBlockDepth;
      float* target = x.panel_at(column - within, panel) + within * kPanel;
      if (count < kPanel) fill_zero(target, kGroup * kPanel);
      for (Index t = 0; t < count; ++t) scatter_group<Format>(target + t, kPanel, values[t]);
    }
  }
}

}  // namespace

void PackedTokens::fill(Index panel, const TokenRows& source) const {
  with_format(weight_dtype, [&](auto format) {
    with_type(source.dtype, [&](auto type) {
      fill_panel<decltype(format), decltype(type)>(*this, panel, source);
    });
  });
}

}  // namespace k3::K3_ISA
