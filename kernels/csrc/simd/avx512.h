// Implements simd/vec.h for AVX-512, with the foundation instructions only.
#pragma once

// GCC 12 warns of the deliberately undefined registers in its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "simd/mxfp4.h"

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

// A scale's 16 values fill one register, and the permute reads only an index's low four bits.
K3_INLINE Vec decode_mxfp4(const Byte* group, Byte scale, int part) {
  const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(group));
  const __m512i bytes = _mm512_cvtepu8_epi32(packed);
  const __m512i values = _mm512_loadu_si512(kMxfp4Values.of[scale]);
  return Vec(_mm512_permutexvar_epi32(part ? _mm512_srli_epi32(bytes, 4) : bytes, values));
}

constexpr int mxfp4_column(int part, int lane) { return 2 * lane + part; }

}  // namespace k3::K3_ISA
