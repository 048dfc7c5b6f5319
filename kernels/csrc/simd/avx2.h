// Implements simd/vec.h for AVX2 with FMA.
#pragma once

#include <immintrin.h>

#include "simd/mxfp4.h"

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

// Every scaled MXFP4 value is a bf16, so two byte look-ups find 32 of them with no arithmetic.
struct Mxfp4Bytes {
  alignas(32) Byte of[256][2][16] = {};  // [scale][low | high][code]

  constexpr Mxfp4Bytes() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 16; ++code) {
        of[scale][0][code] = mxfp4_bits(code, scale) >> 16 & 0xff;
        of[scale][1][code] = mxfp4_bits(code, scale) >> 24;
      }
    }
  }
};
inline constexpr Mxfp4Bytes kMxfp4Bytes;

K3_INLINE Vec decode_mxfp4(const Byte* group, Byte scale, int part) {
  const __m256i nibble = _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4);
  const __m256i codes = _mm256_srlv_epi32(load_twice(group), nibble) & _mm256_set1_epi8(15);
  const __m256i low = _mm256_shuffle_epi8(load_twice(kMxfp4Bytes.of[scale][0]), codes);
  const __m256i high = _mm256_shuffle_epi8(load_twice(kMxfp4Bytes.of[scale][1]), codes);
  const __m256i pairs =
      part < 2 ? _mm256_unpacklo_epi8(low, high) : _mm256_unpackhi_epi8(low, high);
  return Vec(part % 2 ? _mm256_slli_epi32(pairs, 16) : pairs & _mm256_set1_epi32(0xffff0000));
}

constexpr int mxfp4_column(int part, int lane) {
  return part / 2 * 16 + lane % 4 * 4 + (1 - part % 2) * 2 + lane / 4;
}

}  // namespace k3::avx2
