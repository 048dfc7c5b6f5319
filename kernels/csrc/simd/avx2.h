// Implements simd/vec.h for AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include "simd/nibbles.h"

namespace k3::avx2 {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(32)));

K3_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

K3_INLINE __m128i load_16_bytes(const void* source) {
  return _mm_loadu_si128(static_cast<const __m128i_u*>(source));
}

K3_INLINE Vec widen_bf16(const void* source) {
  return Vec(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_16_bytes(source)), 16));
}

K3_INLINE Vec widen_int8(const void* source) {
  const __m128i bytes = _mm_loadl_epi64(static_cast<const __m128i_u*>(source));
  return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
}

// A byte shuffle stays within each half of a register. Filling both halves is free in a load.
K3_INLINE __m256i load_twice(const void* source) {
  return _mm256_broadcastsi128_si256(load_16_bytes(source));
}

K3_INLINE Vec pick(Vec values, Vec indices) {
  return _mm256_permutevar8x32_ps(values, __m256i(indices));
}

// A palette's values are bf16, so two byte look-ups find 32 of them with no arithmetic.
template <class Palettes>
struct PaletteBytes {
  alignas(32) Byte of[Palettes::kCount][2][16] = {};  // [palette][low | high][code]

  constexpr PaletteBytes() {
    for (int palette = 0; palette < Palettes::kCount; ++palette) {
      for (int code = 0; code < 16; ++code) {
        of[palette][0][code] = Palettes::bits(code, palette) >> 16 & 0xff;
        of[palette][1][code] = Palettes::bits(code, palette) >> 24;
      }
    }
  }
};
template <class Palettes>
inline constexpr PaletteBytes<Palettes> kBytesOf;
constexpr int kPaletteBytes = 32;

K3_INLINE Vec join_bytes(__m256i low_bytes, __m256i high_bytes, __m256i nibbles, int part) {
  const __m256i codes = nibbles & _mm256_set1_epi8(15);
  const __m256i low = _mm256_shuffle_epi8(low_bytes, codes);
  const __m256i high = _mm256_shuffle_epi8(high_bytes, codes);
  const __m256i pairs =
      part < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
  return Vec(part % 2 ? _mm256_slli_epi32(pairs, 16) : pairs & _mm256_set1_epi32(0xffff0000));
}

template <class Palettes>
K3_INLINE Vec look_up(const Byte* codes, Index palette, int part) {
  const Byte* bytes = reinterpret_cast<const Byte*>(&kBytesOf<Palettes>) + palette;
  const __m256i shifts = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
  const __m256i nibbles = _mm256_srlv_epi32(load_twice(codes), shifts);
  return join_bytes(load_twice(bytes), load_twice(bytes + 16), nibbles, part);
}

template <class Palettes>
K3_INLINE Vec look_up_scaled(const Byte* codes, Index palette, float scale, int part) {
  return look_up<Palettes>(codes, palette, part) * scale;
}

constexpr int look_up_column(int part, int lane) {
  return part / 2 * 16 + lane % 4 * 4 + (1 - part % 2) * 2 + lane / 4;
}

// Each half of the register takes 16 columns, and so can have its own palette.
template <class Palettes>
K3_INLINE Vec look_up_halves(const Byte* codes, Index first, Index second, int part) {
  const Byte* bytes = reinterpret_cast<const Byte*>(&kBytesOf<Palettes>);
  const auto both = [&](int which) __attribute__((always_inline)) {
    return _mm256_blend_epi32(load_twice(bytes + first + 16 * which),
                              load_twice(bytes + second + 16 * which), 0xf0);
  };
  const __m256i halves = __m256i(_mm256_permute_pd(__m256d(load_twice(codes)), 0b1100));
  const __m256i nibbles = _mm256_srlv_epi64(halves, _mm256_setr_epi64x(0, 4, 0, 4));
  return join_bytes(both(0), both(1), nibbles, part);
}

constexpr int halves_column(int part, int lane) { return 4 * lane + (1 - part % 2) * 2 + part / 2; }

}  // namespace k3::avx2
