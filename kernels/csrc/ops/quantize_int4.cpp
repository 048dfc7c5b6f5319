// Rounds a weight to int4, with the same operations in the same order as linear/int4.py.
#include "ops/ops.h"
#include "ops/span.h"

namespace k3::K3_ISA {
namespace {

constexpr float kPeak = 28800, kCount = kGroup;

using Groups = Vec[kGroup];  // one in each lane

// The rounder is too small only for values that are then clamped anyway.
K3_INLINE Vec nearest(Vec v, float least, float most) {
  v = v > least ? v : splat(least);
  return (v < most ? v : splat(most)) + kRounder - kRounder;
}

struct Fit {
  Vec error, step, zero;
};

Fit fit(const Groups& units, Vec least, Vec most, float below, float above) {
  const Vec gain = (15 + below + above) / max(most - least, splat(120));
  Vec c = {}, cc = {}, u = {}, cu = {};
  for (const Vec unit : units) {
    const Vec code = nearest((unit - least) * gain - below, 0, 15);
    c += code, u += unit;
    cc = fma(code, code, cc), cu = fma(code, unit, cu);  // exact, whether fused or not
  }
  const Vec spread = kCount * cc - c * c;
  const Vec slope = spread > 0 ? (kCount * cu - c * u) / spread : 1 / gain;
  const Vec step = nearest(slope / 8, 1, 511), zero = nearest((8 * c - u / step) / kCount, 0, 127);
  const Vec squares = 64 * cc - 16 * zero * c + kCount * zero * zero, products = 8 * cu - zero * u;
  return {step * (step * squares - 2 * products), step, zero};
}

Fit best_fit(const Groups& units) {
  Vec least = {}, most = {};
  for (const Vec unit : units) least = unit < least ? unit : least, most = max(most, unit);
  Fit best = fit(units, least, most, 0, 0);
  for (int guess = 1; guess < 4; ++guess) {
    const Fit next = fit(units, least, most, guess / 2 * 0.5f, guess % 2 * 0.5f);
    const auto better = next.error < best.error;
    best = {better ? next.error : best.error, better ? next.step : best.step,
            better ? next.zero : best.zero};
  }
  return best;
}

K3_INLINE Bits to_integers(Vec v) { return Bits(__builtin_convertvector(v, Ints)); }

void quantize_span(Byte* values, Byte* grids, Groups& units, float peak, Index groups) {
  for (Vec& unit : units) {
    unit = unit / peak * kPeak;
    unit = unit == unit ? unit + kRounder - kRounder : Vec{};
  }
  const Fit best = best_fit(units);

  Bits words[4] = {};
  for (int column = 0; column < kGroup; ++column) {
    const Vec code = nearest((units[column] / best.step + best.zero) / 8, 0, 15);
    words[column / 8] |= to_integers(code) << column % 8 * 4;
  }
  transpose(words);  // which is its own inverse
  __builtin_memcpy(values, words, groups * kGroup / 2);

  Bits in_order;
  for (int lane = 0; lane < kLanes; ++lane) in_order[lane] = lane;
  const Bits group_of = to_lanes(in_order), grid = to_integers(best.step * 128 + best.zero);
  for (int lane = 0; lane < kLanes; ++lane) {
    const std::uint16_t word = grid[lane];
    if (group_of[lane] < groups) __builtin_memcpy(grids + 2 * group_of[lane], &word, 2);
  }
}

}  // namespace

void quantize_int4(const QuantizeInt4Args& args, int threads) {
  const Tensor& weight = args.weight;
  const Index width = weight.shape[1];
  parallel_rows(weight.shape[0], width, threads, [&](Index row, int) {
    const float peak = largest_magnitude(weight.at(row), weight.dtype, width);
    *args.scales.at<float>(row) = peak / kPeak;
    for (Index start = 0; start < width; start += kSpan) {
      const Range taken = {start, min(kSpan, width - start)};
      Groups units;
      read_span(units, weight.at(row), weight.dtype, taken);
      quantize_span(args.values.at(row, start / 2), args.grids.at(row, start / kGroup), units, peak,
                    ceil_div(taken.size, kGroup));
    }
  });
}

}  // namespace k3::K3_ISA
