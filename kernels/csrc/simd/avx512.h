// Implements simd/vec.h for AVX-512.
#pragma once

#include <immintrin.h>

#include "simd/nibbles.h"

namespace k3::K3_ISA {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(64)));

K3_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

K3_INLINE Vec widen_bf16(const void* source) {
  const __m256i halves = _mm256_loadu_si256(static_cast<const __m256i_u*>(source));
  return Vec(_mm512_slli_epi32(_mm512_cvtepu16_epi32(halves), 16));
}

K3_INLINE Vec widen_int8(const void* source) {
  using Integers = std::int32_t __attribute__((vector_size(64)));
  const __m128i bytes = _mm_loadu_si128(static_cast<const __m128i_u*>(source));
  return __builtin_convertvector(Integers(_mm512_cvtepi8_epi32(bytes)), Vec);
}

K3_INLINE Vec pick(Vec values, Vec indices) {
  return _mm512_permutexvar_ps(__m512i(indices), values);
}

K3_INLINE Vec pick(Vec low, Vec high, Vec indices) {
  return _mm512_permutex2var_ps(low, __m512i(indices), high);
}

constexpr int kPaletteBytes = 64;

// A palette fills one register, and the permute reads only an index's low four bits.
template <class Palettes>
K3_INLINE Vec load_palette(Index palette) {
  return Vec(_mm512_load_si512(palette_words<Palettes>(palette)));
}

// A byte in each lane, shifted so that its low four bits are this part's code.
K3_INLINE Vec nibbles_of(const Byte* codes, int part) {
  const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(codes));
  const __m512i bytes = _mm512_cvtepu8_epi32(packed);
  return Vec(part ? _mm512_srli_epi32(bytes, 4) : bytes);
}

template <class Palettes>
K3_INLINE Vec look_up(const Byte* codes, Index palette, int part) {
  return pick(load_palette<Palettes>(palette), nibbles_of(codes, part));
}

template <class Palettes>
K3_INLINE Vec look_up_scaled(const Byte* codes, Index palette, float scale, int part) {
  return pick(load_palette<Palettes>(palette) * scale, nibbles_of(codes, part));
}

constexpr int look_up_column(int part, int lane) { return 2 * lane + part; }

template <class Palettes>
K3_INLINE Vec look_up_halves(const Byte* codes, Index first, Index second, int part) {
  long long half;
  __builtin_memcpy(&half, codes + 8 * part, sizeof half);
  const __m512i shifts =
      _mm512_setr_epi32(0, 0, 4, 4, 8, 8, 12, 12, 16, 16, 20, 20, 24, 24, 28, 28);
  const __m512i nibbles = _mm512_srlv_epi32(_mm512_set1_epi64(half), shifts);
  return pick(load_palette<Palettes>(part ? second : first), Vec(nibbles));
}

constexpr int halves_column(int part, int lane) { return 16 * part + lane % 2 * 8 + lane / 2; }

}  // namespace k3::K3_ISA
