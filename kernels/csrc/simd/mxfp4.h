// Tabulates the value of every MXFP4 code under every scale, at compile time.
#pragma once

#include "tensor.h"

namespace k3::K3_ISA {

// The fp32 bits of code · 2^(scale - 127).
constexpr std::uint32_t mxfp4_bits(int code, int scale) {
  if (scale == 255) return 0x7fc00000;
  const std::uint32_t sign = std::uint32_t(code >> 3) << 31;
  const int magnitude = code & 7;
  if (magnitude == 0) return sign;
  const int exponent = scale - 1 + magnitude / 2;
  const std::uint32_t fraction = magnitude > 1 && magnitude % 2 ? 1 << 22 : 0;
  if (exponent >= 255) return sign | 0x7f800000;
  if (exponent <= 0) return sign | (1 << 23 | fraction) >> (1 - exponent);
  return sign | exponent << 23 | fraction;
}

struct Mxfp4Values {
  alignas(64) std::uint32_t of[256][16] = {};  // [scale][code]

  constexpr Mxfp4Values() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) of[scale][code] = mxfp4_bits(code, scale);
    }
  }
};
inline constexpr Mxfp4Values kMxfp4Values;

}  // namespace k3::K3_ISA
