// AVX-512 with bf16 dot products. A lane may hold a pair of bf16 values, which adds to simd/vec.h:
//
//   add_pair_products(total, a, b)    total += both products of each lane, exact and summed in fp32
//   pair_up(first, second)            32 values, rounded to bf16
//   decode_mxfp4_pairs(group, scale)  a group's 32 values, in the order of mxfp4_pair_column(place)
#pragma once

#include "simd/avx512.h"

#define K3_HAS_PAIRS

namespace k3::avx512bf16 {

K3_INLINE void add_pair_products(Vec& total, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
}

K3_INLINE Vec pair_up(Vec first, Vec second) { return Vec(_mm512_cvtne2ps_pbh(second, first)); }

// Each scale's 16 values come twice, as the permute reads five bits of an index.
struct Mxfp4Halves {
  alignas(64) std::uint16_t of[256][32] = {};

  constexpr Mxfp4Halves() {
    for (int scale = 0; scale < 256; ++scale) {
      for (int code = 0; code < 32; ++code) of[scale][code] = mxfp4_bits(code % 16, scale) >> 16;
    }
  }
};
inline constexpr Mxfp4Halves kMxfp4Halves;

// Each quarter of the register gets the whole group, and takes one nibble of every 16 bits.
K3_INLINE Vec decode_mxfp4_pairs(const Byte* group, Byte scale) {
  constexpr long long kNibble = 0x0004000400040004;
  const __m512i shifts = _mm512_setr_epi64(0, 0, 1, 1, 2, 2, 3, 3) * kNibble;
  const __m128i packed = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(group));
  const __m512i codes = _mm512_srlv_epi16(_mm512_broadcast_i32x4(packed), shifts);
  return Vec(_mm512_permutexvar_epi16(codes, _mm512_load_si512(kMxfp4Halves.of[scale])));
}

constexpr int mxfp4_pair_column(int place) { return place % 8 * 4 + place / 8; }

}  // namespace k3::avx512bf16
