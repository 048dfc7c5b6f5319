// Vectors of bytes, for integer dot products. An instruction set's header in bytes/ adds:
//
//   add_dots(dots, u, s)        adds to each lane the products of its four bytes, unsigned in u and
//                               signed in s. A set may keep a lane's total as two int16 that wrap,
//                               one for each pair of bytes, so each must end within that range
//   scale_dots(dots, factor)    each lane's total times an int16 that `factor` holds twice, as fp32
//   transpose(vectors)          deals runs of 16 bytes out to the lanes: vector j gets their word j
//   to_lanes(vector)            moves element i to the lane that `transpose` gives to run i
//   widen_u8, widen_u16         kLanes values, from any address
//   mxfp4_levels(codes)         12 + twice the value of each MXFP4 code, so 0 to 24
#pragma once

#include "simd/vec.h"

namespace k3::K3_ISA {

using Ints = std::int32_t __attribute__((vector_size(sizeof(Vec))));
using Shorts = std::uint16_t __attribute__((vector_size(sizeof(Vec))));
using Bytes = Byte __attribute__((vector_size(sizeof(Vec))));

constexpr Byte kMxfp4Zero = 12;
alignas(16) inline constexpr Byte kMxfp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                      12, 11, 10, 9,  8,  6,  4,  0};

K3_INLINE Vec to_floats(Bits integers) { return __builtin_convertvector(Ints(integers), Vec); }

K3_INLINE Bits load_bits(const void* source) {
  Bits bits;
  __builtin_memcpy(&bits, source, sizeof bits);
  return bits;
}

// Keeps a vector in a register. Left to itself on x86, GCC turns a chain of sums into a tree that
// spills.
K3_INLINE Bits pinned(Bits bits) {
#ifdef __AVX2__
  asm("" : "+v"(bits));
#endif
  return bits;
}

// The same for an address, so that loads near it need no index register.
K3_INLINE const Byte* pinned(const Byte* address) {
  asm("" : "+r"(address));
  return address;
}

// Adding this to a value below 2^22 leaves the nearest integer in the low bits, ties to even.
constexpr float kRounder = 0x1.8p23f;

}  // namespace k3::K3_ISA

#include K3_BYTES_HEADER
