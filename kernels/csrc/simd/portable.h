// Implements simd/vec.h with the compiler's generic vectors, which become NEON or SSE2.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "simd/nibbles.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "checkpoints are little-endian");

namespace k3::portable {

constexpr int kLanes = 4;
using Vec = float __attribute__((vector_size(16)));

#ifdef __aarch64__
constexpr int kRegisters = 32;
K3_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
constexpr int kRegisters = 16;
K3_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif

using Words = std::uint32_t __attribute__((vector_size(16)));

K3_INLINE Vec widen_bf16(const void* source) {
  std::uint16_t __attribute__((vector_size(8))) halves;
  __builtin_memcpy(&halves, source, sizeof halves);
  return Vec(__builtin_convertvector(halves, Words) << 16);
}

K3_INLINE Vec widen_int8(const void* source) {
  using Integers = std::int32_t __attribute__((vector_size(16)));
  std::int8_t __attribute__((vector_size(4))) bytes;
  __builtin_memcpy(&bytes, source, sizeof bytes);
  return __builtin_convertvector(__builtin_convertvector(bytes, Integers), Vec);
}

K3_INLINE Vec pick(Vec values, Vec indices) {
  const Words lanes = Words(values), at = Words(indices) % 4;
  return Vec(Words{lanes[at[0]], lanes[at[1]], lanes[at[2]], lanes[at[3]]});
}

constexpr int kPaletteBytes = 64;

template <class Palettes>
K3_INLINE Vec look_up(const Byte* codes, Index palette, int part) {
  const std::uint32_t* values = palette_words<Palettes>(palette);
  const Byte a = codes[2 * part], b = codes[2 * part + 1];
  return Vec(Words{values[a & 15], values[a >> 4], values[b & 15], values[b >> 4]});
}

template <class Palettes>
K3_INLINE Vec look_up_scaled(const Byte* codes, Index palette, float scale, int part) {
  return look_up<Palettes>(codes, palette, part) * scale;
}

constexpr int look_up_column(int part, int lane) { return 4 * part + lane; }

template <class Palettes>
K3_INLINE Vec look_up_halves(const Byte* codes, Index first, Index second, int part) {
  return look_up<Palettes>(codes, part < 4 ? first : second, part);
}

constexpr int halves_column(int part, int lane) { return look_up_column(part, lane); }

}  // namespace k3::portable
