#pragma once

#include "simd/vec.h"

namespace k3::K3_ISA {

// The shape that fills three quarters of the registers: kTileRows by kPanel sums.
constexpr int kTileRows = kRegisters * 3 / 8;
constexpr int kPanel = 2 * kLanes;

// A block of a matrix product, held in registers and built up from outer products.
template <int Rows, int Vectors, bool Paired = false>
struct Tile {
  Vec sums[Rows][Vectors] = {};

  // sums[r] += column[r · stride] · row
  K3_INLINE void add_outer(const float* column, Index stride, const float* row) {
    Vec parts[Vectors];
    K3_UNROLL for (int v = 0; v < Vectors; ++v) parts[v] = load(row + v * kLanes);
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      const Vec factor = splat_bits(column + r * stride);
      K3_UNROLL for (int v = 0; v < Vectors; ++v) add_product<Paired>(sums[r][v], factor, parts[v]);
    }
  }

  K3_INLINE void store_to(float* out, Index stride) const {
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      K3_UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * stride + v * kLanes, sums[r][v]);
    }
  }

  K3_INLINE void add_to(float* out, Index stride) const {
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      K3_UNROLL for (int v = 0; v < Vectors; ++v) {
        float* target = out + r * stride + v * kLanes;
        store(target, load(target) + sums[r][v]);
      }
    }
  }
};

}  // namespace k3::K3_ISA
