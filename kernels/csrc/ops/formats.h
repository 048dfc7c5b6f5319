// The ways in which weights are stored. Products read them a group of columns at a time, so a new
// format needs only a struct here.
#pragma once

#include "simd/vec.h"

namespace k3::K3_ISA {

constexpr int kGroup = 32;
constexpr int kParts = kGroup / kLanes;

struct Row {
  const Byte* values;
  const Byte* scales;
};

// A weight [rows, columns], where the checkpoint has it. Strides are in bytes.
struct Matrix {
  const Byte* values;
  Index stride;
  const Byte* scales = nullptr;
  Index scale_stride = 0;

  K3_INLINE Row row(Index index) const {
    return {values + index * stride, scales + index * scale_stride};
  }
};

template <class T>
struct Dense {
  static constexpr bool kScaled = false;
  static constexpr Index kGroupBytes = kGroup * sizeof(T);

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    return load(reinterpret_cast<const T*>(row.values) + group * kGroup + part * kLanes);
  }

  static constexpr int column(int part, int lane) { return part * kLanes + lane; }
};

struct Mxfp4 {
  static constexpr bool kScaled = true;
  static constexpr Index kGroupBytes = kGroup / 2;

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    return decode_mxfp4(row.values + group * kGroupBytes, row.scales[group], part);
  }

  static constexpr int column(int part, int lane) { return mxfp4_column(part, lane); }
};

template <class Body>
K3_INLINE void with_format(Dtype dtype, Body body) {
  if (dtype == Dtype::kUint8) return body(Mxfp4{});
  with_type(dtype, [&](auto type) { body(Dense<decltype(type)>{}); });
}

// A copy of the columns after a row's last whole group, filled up with zeros.
// Scaled formats have no such columns.
template <class Format>
struct Remainder {
  Byte values[Format::kGroupBytes];

  Row copy(Row row, Index columns) {
    __builtin_memset(values, 0, sizeof values);
    __builtin_memcpy(values, row.values + columns / kGroup * Format::kGroupBytes,
                     columns % kGroup * Format::kGroupBytes / kGroup);
    return {values, row.scales};
  }
};

}  // namespace k3::K3_ISA
