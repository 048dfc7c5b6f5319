// Reads rows that are to be rounded. A *span* is as many groups of columns as a vector has lanes.
#pragma once

#include "ops/formats.h"
#include "ops/parallel.h"
#include "simd/bytes.h"

namespace k3::K3_ISA {

constexpr Index kSpan = kLanes * kGroup;

// NaN if the row holds one.
inline float largest_magnitude(const void* row, Dtype dtype, Index columns) {
  Bits lanes = {};
  with_type(dtype, [&](auto type) {
    for_each_vector(columns, [&](Index i, Index n) K3_INLINE_LAMBDA {
      const Bits bits = Bits(load(static_cast<const decltype(type)*>(row) + i, n)) & 0x7fffffff;
      lanes = bits > lanes ? bits : lanes;
    });
  });
  std::uint32_t largest = 0;
  for (int lane = 0; lane < kLanes; ++lane) largest = lanes[lane] > largest ? lanes[lane] : largest;
  return load_one(&largest);
}

// Gives each lane one group, in the order of `transpose`: vector c gets the group's column c. The
// span is `lead` zeros, then the columns `taken` of the row, and then zeros again.
inline void read_span(Vec (&columns)[kGroup], const void* row, Dtype dtype, Range taken,
                      Index lead = 0) {
  float values[kSpan];
  if (taken.size < kSpan) fill_zero(values, kSpan);
  with_type(dtype, [&](auto type) {
    convert(values + lead, static_cast<const decltype(type)*>(row) + taken.start, taken.size);
  });
  Quad quads[kGroup / 4][kLanes];
  for (int group = 0; group < kLanes; ++group) {
    for (int q = 0; q < kGroup / 4; ++q) {
      __builtin_memcpy(&quads[q][group], values + group * kGroup + 4 * q, sizeof(Quad));
    }
  }
  for (int q = 0; q < kGroup / 4; ++q) {
    Bits vectors[4];
    for (int j = 0; j < 4; ++j) vectors[j] = load_bits(quads[q] + j * kLanes / 4);
    transpose(vectors);
    for (int j = 0; j < 4; ++j) columns[4 * q + j] = Vec(vectors[j]);
  }
}

}  // namespace k3::K3_ISA
