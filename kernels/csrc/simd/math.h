// Elementary functions, good to a few units in the last place. NaN in gives NaN out.
#pragma once

#include "kernels.h"
#include "simd/vec.h"

namespace k3::K3_ISA {

K3_INLINE Vec abs(Vec x) { return Vec(Bits(x) & 0x7fffffff); }

// e^x = power · (1 + rest), where power is a power of two, or zero once it would be denormal.
// x must be below 88. No op takes the exponential of much more than zero.
struct Exponential {
  Vec power, rest;

  K3_INLINE explicit Exponential(Vec x) {
    constexpr float kLog2E = 1.44269504f, kLn2High = 0x1.62e4p-1f, kLn2Low = 0x1.7f7d1cp-20f;
    // Adding this rounds to an integer, and leaves its biased exponent in the lowest bits.
    constexpr float kRounder = 0x1.8p23f + 127;
    x = max(x, splat(-88.f));
    const Vec biased = fma(x, splat(kLog2E), splat(kRounder));
    const Vec n = biased - kRounder;
    const Vec r = fma(n, splat(-kLn2Low), fma(n, splat(-kLn2High), x));

    // The Taylor series to r⁷, in pairs of terms, which shortens the chain of dependent steps.
    const auto pair = [&](float a, float b) { return fma(r, splat(1 / b), splat(1 / a)); };
    const Vec square = r * r;
    const Vec series = fma(fma(pair(720, 5040), square, pair(24, 120)), square, pair(2, 6));
    power = Vec(Bits(biased) << 23);
    rest = fma(series, square, r);
  }
};

K3_INLINE Vec exp(Vec x) {
  const Exponential e(x);
  return fma(e.power, e.rest, e.power);
}

K3_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp(-abs(x));
  return (x < 0.f ? small : splat(1)) / (1.f + small);
}

// Through e^x - 1, which keeps the precision of small inputs.
K3_INLINE Vec tanh(Vec x) {
  const Exponential e(-2.f * abs(x));
  const Vec less_one = fma(e.power, e.rest, e.power - 1.f);
  return Vec(Bits(abs(less_one / (less_one + 2.f))) | (Bits(x) & 0x80000000));
}

// max(x, 0) + log(1 + u) with u = e^-|x|, where log(1 + u) = 2 atanh(u / (2 + u)).
K3_INLINE Vec softplus(Vec x) {
  const Vec u = exp(-abs(x));
  const Vec s = u / (2.f + u);
  Vec series = {};
  for (int odd = 15; odd > 0; odd -= 2) series = fma(series, s * s, splat(2.f / odd));
  return fma(series, s, max(x, Vec{}));
}

K3_INLINE Vec soft_cap(Vec x, float cap) { return cap == 0 ? x : cap * tanh(x * (1 / cap)); }

K3_INLINE Vec gated(Vec gate, Vec up, Caps caps) {
  return soft_cap(gate, caps.gate) * sigmoid(gate) * soft_cap(up, caps.up);
}

K3_INLINE float inverse_sqrt(float x) { return 1 / __builtin_sqrtf(x); }

template <class A, class B>
K3_INLINE float dot(const A* a, const B* b, Index size) {
  constexpr int kChains = 4;  // to hide the latency of an FMA
  Vec sums[kChains] = {};
  Index done = 0;
  for (; done + kChains * kLanes <= size; done += kChains * kLanes) {
    K3_UNROLL for (int c = 0; c < kChains; ++c) {
      sums[c] = fma(load(a + done + c * kLanes), load(b + done + c * kLanes), sums[c]);
    }
  }
  for_each_vector(size - done, [&](Index i, Index n) {
    sums[0] = fma(load(a + done + i, n), load(b + done + i, n), sums[0]);
  });
  return sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

template <class T>
K3_INLINE float inverse_rms(const T* x, Index size, float eps) {
  return inverse_sqrt(dot(x, x, size) / size + eps);
}

template <class Out, class T>
K3_INLINE void normalize(Out* out, const T* x, const float* weight, Index size, float eps) {
  const float scale = inverse_rms(x, size, eps);
  for_each_vector(size, [&](Index i, Index n) {
    store(out + i, load(x + i, n) * scale * load(weight + i, n), n);
  });
}

// out = x ⊙ sigmoid(gate), where out and gate are rows of the given dtype.
inline void write_gated_row(void* out, const void* gate, Dtype dtype, const float* x, Index size) {
  with_type(dtype, [&](auto type) {
    using T = decltype(type);
    for_each_vector(size, [&](Index i, Index n) {
      const Vec open = sigmoid(load(static_cast<const T*>(gate) + i, n));
      store(static_cast<T*>(out) + i, load(x + i, n) * open, n);
    });
  });
}

}  // namespace k3::K3_ISA
