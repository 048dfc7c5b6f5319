// A vector of fp32 lanes. Its operators are the compiler's own, and an instruction set adds:
//
//   Vec, kLanes, kRegisters
//   fma(a, b, c)                      a · b + c
//   widen_bf16(source), widen_int8    kLanes values, from any address
//   pick(values, indices)             lane l is values[the bits of indices[l], mod kLanes]
//
// These return kLanes of the values of 32 four-bit codes, in whatever order is cheapest. A palette
// of simd/nibbles.h is named by its number times kPaletteBytes.
//
//   look_up<Palettes>(codes, palette, part)                in the order look_up_column(part, lane)
//   look_up_scaled<Palettes>(codes, palette, scale, part)  the same, times a scale
//   look_up_halves<Palettes>(codes, first, second, part)   with a palette for each 16 columns, in
//                                                          the order halves_column(part, lane)
#pragma once

#include K3_ISA_HEADER

#ifdef K3_SANITIZE
#define K3_UNROLL  // which would only slow the build
#else
// Accumulators stay in registers only if the loops over them are unrolled early.
#define K3_UNROLL _Pragma("GCC unroll 32")
#endif
#define K3_INLINE_LAMBDA __attribute__((always_inline))

namespace k3::K3_ISA {

using Bits = std::uint32_t __attribute__((vector_size(sizeof(Vec))));
using Quad = float __attribute__((vector_size(16)));
enum class Bf16 : std::uint16_t {};

#ifdef K3_HAS_PAIRS
constexpr bool kHasPairs = true;
#else
constexpr bool kHasPairs = false;
void add_pair_products(Vec& total, Vec a, Vec b);  // named only in branches that are discarded
#endif

// These are defined, and used, only with 16 lanes.
Vec nibbles_of(const Byte* codes, int part);
Vec pick(Vec low, Vec high, Vec indices);  // from 2 · kLanes values

constexpr Index kCacheLine = 64;
constexpr float kInfinity = __builtin_inff();

constexpr Index min(Index a, Index b) { return a < b ? a : b; }
constexpr Index max(Index a, Index b) { return a > b ? a : b; }
constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// Subtracting zero, unlike adding it, changes no value, so this is a bare broadcast.
K3_INLINE Vec splat(float x) { return x - Vec{}; }

// The same for a word that may be a pair, whose bits no arithmetic may touch.
K3_INLINE Vec splat_bits(const float* source) {
  std::uint32_t word;
  __builtin_memcpy(&word, source, sizeof word);
  return Vec(word + Bits{});
}

// total += a · b, for tiles that use nearly every register. Left to itself on x86, GCC moves such
// sums between registers and loads an operand anew for each use, which costs up to a fifth.
template <bool Paired = false>
K3_INLINE void add_product(Vec& total, Vec a, Vec b) {
  if constexpr (Paired) return add_pair_products(total, a, b);
#ifdef __FMA__
  asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "v"(b));
#else
  total = fma(a, b, total);
#endif
}

// The same, reading b from memory anew, where a register for it cannot be spared.
K3_INLINE void add_product_from(Vec& total, Vec a, const float* b) {
  using Unaligned = float __attribute__((vector_size(sizeof(Vec)), aligned(4), may_alias));
#if defined(__FMA__) && !defined(K3_SANITIZE)  // sanitizers do not see what asm reads
  asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(a), "m"(*reinterpret_cast<const Unaligned*>(b)));
#else
  total = fma(a, *reinterpret_cast<const Unaligned*>(b), total);
#endif
}

// Where either is NaN, this returns the first.
K3_INLINE Vec max(Vec a, Vec b) { return b > a ? b : a; }

K3_INLINE Quad fold(Vec v) {
  Quad quads[kLanes / 4];
  __builtin_memcpy(quads, &v, sizeof v);
  Quad total = quads[0];
  for (int i = 1; i < kLanes / 4; ++i) total += quads[i];
  return total;
}

K3_INLINE float sum(Vec v) {
  const Quad q = fold(v);
  return (q[0] + q[2]) + (q[1] + q[3]);
}

// The sums of four vectors, with the same bits as `sum` gives, for half the shuffles.
K3_INLINE Quad sum_four(const Vec* v) {
  const auto interleave = [](Quad a, Quad b) {
    return Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  };
  const Quad a = interleave(fold(v[0]), fold(v[1])), b = interleave(fold(v[2]), fold(v[3]));
  return Quad{a[0], a[1], b[0], b[1]} + Quad{a[2], a[3], b[2], b[3]};
}

// Loads and stores need no alignment. Given a count, they touch no memory past it, and the other
// lanes load as zero.
K3_INLINE Vec load(const float* source, Index count = kLanes) {
  Vec v = {};
  __builtin_memcpy(&v, static_cast<const void*>(source), count * sizeof(float));
  return v;
}

K3_INLINE Vec load(const Bf16* source, Index count = kLanes) {
  if (count == kLanes) return widen_bf16(source);
  Bf16 padded[kLanes] = {};
  __builtin_memcpy(padded, static_cast<const void*>(source), count * sizeof(Bf16));
  return widen_bf16(padded);
}

K3_INLINE void store(float* target, Vec v, Index count = kLanes) {
  __builtin_memcpy(static_cast<void*>(target), &v, count * sizeof(float));
}

// The nearest value that a T can hold, ties to even.
template <class T>
K3_INLINE Vec round_to(Vec v) {
  if constexpr (sizeof(T) == sizeof(float)) return v;
  const Bits bits = Bits(v);
  const Vec rounded = Vec((bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000);
  return v == v ? rounded : splat(__builtin_nanf(""));
}

K3_INLINE void store(Bf16* target, Vec v, Index count = kLanes) {
  using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec) / 2)));
  const Halves halves = __builtin_convertvector(Bits(round_to<Bf16>(v)) >> 16, Halves);
  __builtin_memcpy(static_cast<void*>(target), &halves, count * sizeof(Bf16));
}

template <class T>
K3_INLINE float load_one(const T* source) {
  std::uint32_t bits = 0;
  __builtin_memcpy(&bits, static_cast<const void*>(source), sizeof(T));
  bits <<= 32 - 8 * sizeof(T);
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// Calls body(start, count) for each vector of a row. Only the last count is not a constant.
template <class Body>
K3_INLINE void for_each_vector(Index size, Body body) {
  Index start = 0;
  for (; start + kLanes <= size; start += kLanes) body(start, kLanes);
  if (start < size) body(start, size % kLanes);
}

// Calls body with a float or a Bf16, whose type is what matters.
template <class Body>
K3_INLINE void with_type(Dtype dtype, Body body) {
  dtype == Dtype::kFloat32 ? body(float{}) : body(Bf16{});
}

template <class From, class To>
K3_INLINE void convert(To* target, const From* source, Index size) {
  for_each_vector(size, [&](Index i, Index n) { store(target + i, load(source + i, n), n); });
}

inline void read_row(float* target, const void* source, Dtype dtype, Index size) {
  with_type(dtype,
            [&](auto type) { convert(target, static_cast<const decltype(type)*>(source), size); });
}

inline void write_row(void* target, Dtype dtype, const float* source, Index size) {
  with_type(dtype, [&](auto type) { convert(static_cast<decltype(type)*>(target), source, size); });
}

inline void fill_zero(float* target, Index size) {
  __builtin_memset(target, 0, size * sizeof(float));
}

// A prefetch cannot fault, so the address may lie past the end of an array.
template <class T>
K3_INLINE const T* beyond(const T* base, Index bytes) {
  return reinterpret_cast<const T*>(std::uintptr_t(base) + bytes);
}

K3_INLINE void prefetch(const void* base, Index offset = 0) {
  __builtin_prefetch(beyond(base, offset));
}

K3_INLINE void prefetch_bytes(const void* base, Index size) {
  for (Index offset = 0; offset < size + kCacheLine - 1; offset += kCacheLine) {
    prefetch(base, offset);
  }
}

K3_INLINE void prefetch_to_l2(const void* base, Index offset = 0) {
  __builtin_prefetch(beyond(base, offset), 0, 2);
}

}  // namespace k3::K3_ISA
