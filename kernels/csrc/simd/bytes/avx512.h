// Implements simd/bytes.h for AVX-512, with VNNI where the instruction set has it.
#pragma once

namespace k3::K3_ISA {

#ifdef K3_HAS_VNNI
K3_INLINE Bits add_dots(Bits dots, Bits u, Bits s) {
  return Bits(_mm512_dpbusd_epi32(__m512i(dots), __m512i(u), __m512i(s)));
}

// Both forms round the exact product once, so they give the same bits.
K3_INLINE Vec scale_dots(Bits dots, Bits factor) {
  return to_floats(dots) * to_floats(factor >> 16);
}
#else
K3_INLINE Bits add_dots(Bits dots, Bits u, Bits s) {
  return Bits(Shorts(dots) + Shorts(_mm512_maddubs_epi16(__m512i(u), __m512i(s))));
}

K3_INLINE Vec scale_dots(Bits dots, Bits factor) {
  return to_floats(Bits(_mm512_madd_epi16(__m512i(dots), __m512i(factor))));
}
#endif

K3_INLINE void transpose(Bits (&v)[4]) {
  const __m512i a = _mm512_unpacklo_epi32(__m512i(v[0]), __m512i(v[1]));
  const __m512i b = _mm512_unpackhi_epi32(__m512i(v[0]), __m512i(v[1]));
  const __m512i c = _mm512_unpacklo_epi32(__m512i(v[2]), __m512i(v[3]));
  const __m512i d = _mm512_unpackhi_epi32(__m512i(v[2]), __m512i(v[3]));
  v[0] = Bits(_mm512_unpacklo_epi64(a, c)), v[1] = Bits(_mm512_unpackhi_epi64(a, c));
  v[2] = Bits(_mm512_unpacklo_epi64(b, d)), v[3] = Bits(_mm512_unpackhi_epi64(b, d));
}

K3_INLINE Bits to_lanes(Bits v) {
  const Bits runs = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
  return Bits(_mm512_permutexvar_epi32(__m512i(runs), __m512i(v)));
}

K3_INLINE Bits widen_u8(const void* source) {
  return Bits(_mm512_cvtepu8_epi32(_mm_loadu_si128(static_cast<const __m128i_u*>(source))));
}

K3_INLINE Bits widen_u16(const void* source) {
  return Bits(_mm512_cvtepu16_epi32(_mm256_loadu_si256(static_cast<const __m256i_u*>(source))));
}

K3_INLINE Bits mxfp4_levels(Bits codes) {
  const __m128i table = _mm_load_si128(reinterpret_cast<const __m128i*>(kMxfp4Levels));
  return Bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(table), __m512i(codes)));
}

}  // namespace k3::K3_ISA
