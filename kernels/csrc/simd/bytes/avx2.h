// Implements simd/bytes.h for AVX2.
#pragma once

namespace k3::avx2 {

K3_INLINE Bits add_dots(Bits dots, Bits u, Bits s) {
  return Bits(Shorts(dots) + Shorts(_mm256_maddubs_epi16(__m256i(u), __m256i(s))));
}

K3_INLINE Vec scale_dots(Bits dots, Bits factor) {
  return to_floats(Bits(_mm256_madd_epi16(__m256i(dots), __m256i(factor))));
}

K3_INLINE void transpose(Bits (&v)[4]) {
  const __m256i a = _mm256_unpacklo_epi32(__m256i(v[0]), __m256i(v[1]));
  const __m256i b = _mm256_unpackhi_epi32(__m256i(v[0]), __m256i(v[1]));
  const __m256i c = _mm256_unpacklo_epi32(__m256i(v[2]), __m256i(v[3]));
  const __m256i d = _mm256_unpackhi_epi32(__m256i(v[2]), __m256i(v[3]));
  v[0] = Bits(_mm256_unpacklo_epi64(a, c)), v[1] = Bits(_mm256_unpackhi_epi64(a, c));
  v[2] = Bits(_mm256_unpacklo_epi64(b, d)), v[3] = Bits(_mm256_unpackhi_epi64(b, d));
}

K3_INLINE Bits to_lanes(Bits v) {
  return Bits(_mm256_permutevar8x32_epi32(__m256i(v), _mm256_setr_epi32(0, 2, 4, 6, 1, 3, 5, 7)));
}

K3_INLINE Bits widen_u8(const void* source) {
  return Bits(_mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i_u*>(source))));
}

K3_INLINE Bits widen_u16(const void* source) {
  return Bits(_mm256_cvtepu16_epi32(load_16_bytes(source)));
}

K3_INLINE Bits mxfp4_levels(Bits codes) {
  return Bits(_mm256_shuffle_epi8(load_twice(kMxfp4Levels), __m256i(codes)));
}

}  // namespace k3::avx2
