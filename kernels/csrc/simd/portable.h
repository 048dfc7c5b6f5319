// Implements simd/vec.h with the compiler's generic vectors, which become NEON or SSE2.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "simd/mxfp4.h"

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

K3_INLINE Vec decode_mxfp4(const Byte* group, Byte scale, int part) {
  const std::uint32_t* values = kMxfp4Values.of[scale];
  const Byte a = group[2 * part], b = group[2 * part + 1];
  return Vec(Words{values[a & 15], values[a >> 4], values[b & 15], values[b >> 4]});
}

constexpr int mxfp4_column(int part, int lane) { return 4 * part + lane; }

}  // namespace k3::portable
