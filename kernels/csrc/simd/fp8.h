// Widens e4m3 values, which have a sign, four bits of exponent and three of fraction. There is no
// infinity, and all ones is NaN. No fp32 denormal arises on the way, so those may be flushed.
#pragma once

#include "simd/vec.h"

namespace k3::K3_ISA {

struct Fp8Values {
  float of[256] = {};

  constexpr Fp8Values() {
    for (int code = 0; code < 128; ++code) {
      const int exponent = code / 8, fraction = code % 8;
      const float size = (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.f;
      of[code] = size;
      of[code + 128] = -size;
    }
    of[127] = of[255] = __builtin_nanf("");
  }
};
inline constexpr Fp8Values kFp8Values;

inline void read_fp8_row(float* target, const Byte* source, Index size) {
  Index done = 0;
#ifdef __F16C__
  // With a bit put in front of its exponent, a code is the fp16 of its value over 256. That bit
  // starts as a copy of the sign, and must end as 0, or as 1 for NaN: the carry out of code + 1.
  using Halves = std::uint16_t __attribute__((vector_size(32)));
  for (; done + 16 <= size; done += 16) {
    const __m128i codes = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(source + done));
    const Halves shifted = Halves(_mm256_cvtepi8_epi16(codes)) << 7;
    const __m256i halves = __m256i(shifted ^ ((shifted + 0x80) & 0x4000));
#ifdef __AVX512F__
    store(target + done, Vec(_mm512_cvtph_ps(halves)) * 256.f);
#else
    store(target + done, _mm256_cvtph_ps(_mm256_castsi256_si128(halves)) * 256.f);
    store(target + done + kLanes, _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1)) * 256.f);
#endif
  }
#endif
  for (; done < size; ++done) target[done] = kFp8Values.of[source[done]];
}

}  // namespace k3::K3_ISA
