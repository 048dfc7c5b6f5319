// Tabulates what four-bit codes stand for, at compile time. A format has one *palette* of 16 values
// for each of its scales or zero points. Every value is exact in bf16.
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

// The fp32 bits of ±whole · 2^exponent.
constexpr std::uint32_t float_bits(bool negative, std::uint32_t whole, int exponent) {
  const std::uint32_t sign = std::uint32_t(negative) << 31;
  if (whole == 0) return sign;
  const int top = 31 - __builtin_clz(whole);
  return sign | (127 + exponent + top) << 23 | (whole << (23 - top) & 0x7fffff);
}

struct Mxfp4Palettes {
  static constexpr int kCount = 256;
  static constexpr std::uint32_t bits(int code, int scale) { return mxfp4_bits(code, scale); }
};

// An e2m1 code times an e4m3 scale.
struct Nvfp4Palettes {
  static constexpr int kCount = 256;
  static constexpr std::uint32_t bits(int code, int scale) {
    if (scale % 128 == 127) return 0x7fc00000;
    constexpr int kHalves[] = {0, 1, 2, 3, 4, 6, 8, 12};
    const int exponent = scale % 128 / 8, eighths = scale % 8 + (exponent ? 8 : 0);
    return float_bits(code / 8 != scale / 128, kHalves[code % 8] * eighths,
                      (exponent ? exponent : 1) - 11);
  }
};

struct Int4Palettes {
  static constexpr int kCount = 16;
  static constexpr std::uint32_t bits(int code, int zero) {
    return float_bits(code < zero, code < zero ? zero - code : code - zero, 0);
  }
};

template <class Palettes>
struct PaletteWords {
  alignas(64) std::uint32_t of[Palettes::kCount][16] = {};  // [palette][code]

  constexpr PaletteWords() {
    for (int palette = 0; palette < Palettes::kCount; ++palette) {
      for (int code = 0; code < 16; ++code) of[palette][code] = Palettes::bits(code, palette);
    }
  }
};
template <class Palettes>
inline constexpr PaletteWords<Palettes> kPaletteWords;

template <class Palettes>
K3_INLINE const std::uint32_t* palette_words(Index offset) {
  return reinterpret_cast<const std::uint32_t*>(
      reinterpret_cast<const Byte*>(&kPaletteWords<Palettes>) + offset);
}

}  // namespace k3::K3_ISA
