// Implements simd/bytes.h with the compiler's generic vectors.
#pragma once

namespace k3::portable {

K3_INLINE Bits add_dots(Bits dots, Bits u, Bits s) {
  using Signed = std::int16_t __attribute__((vector_size(sizeof(Vec))));
  const Shorts even = Shorts(Signed(Shorts(s) << 8) >> 8), odd = Shorts(Signed(s) >> 8);
  return Bits(Shorts(dots) + (Shorts(u) & 0xff) * even + (Shorts(u) >> 8) * odd);
}

K3_INLINE Vec scale_dots(Bits dots, Bits factor) {
  return to_floats(Bits((Ints(dots << 16) >> 16) + (Ints(dots) >> 16))) * to_floats(factor >> 16);
}

K3_INLINE void transpose(Bits (&v)[4]) {
  const Bits a = v[0], b = v[1], c = v[2], d = v[3];
  K3_UNROLL for (int j = 0; j < 4; ++j) v[j] = Bits{a[j], b[j], c[j], d[j]};
}

K3_INLINE Bits to_lanes(Bits v) { return v; }

K3_INLINE Bits widen_u8(const void* source) {
  const Byte* bytes = static_cast<const Byte*>(source);
  return Bits{bytes[0], bytes[1], bytes[2], bytes[3]};
}

K3_INLINE Bits widen_u16(const void* source) { return Bits(widen_bf16(source)) >> 16; }

// Generic vectors have no table look-up. Twice the magnitudes are 0, 1, 2, 3, 4, 6, 8 and 12.
K3_INLINE Bits mxfp4_levels(Bits codes) {
  const Bytes rank = Bytes(codes) & 7;
  const Bytes size = rank + (Bytes(rank > 4) & (rank - 4)) + (Bytes(rank == 7) & 2);
  return Bits(Bytes(codes) > 7 ? kMxfp4Zero - size : kMxfp4Zero + size);
}

}  // namespace k3::portable
