// A weight [rows, columns], where the checkpoint has it. `formats/cpu.py` describes it.
#pragma once

#include "tensor.h"

namespace k3 {

enum class Encoding : Index {
  // Each of these has a decoder in ops/formats.h.
  kFloat32,
  kBfloat16,
  kInt8,
  kMxfp4,
  kNvfp4,
  kInt4,
  kReorderedInt4,
  // These meet activations that are rounded to 8 bits, in ops/product_integer.cpp.
  kIntegerMxfp4,
  kRoundedInt4,  // `zeros` holds each group's step and zero point, and `scales` each row's scale
  kIntegerInt4,
};

K3_INLINE bool rounds_activations(Encoding encoding) { return encoding >= Encoding::kIntegerMxfp4; }

K3_INLINE Encoding encoding_of(Dtype floats) {
  return floats == Dtype::kFloat32 ? Encoding::kFloat32 : Encoding::kBfloat16;
}

struct Row {
  const Byte* values;
  const Byte* scales;
};

// Strides are in bytes. What an encoding does not have is null.
struct Matrix {
  const Byte* values;
  Index stride;
  const Byte* scales = nullptr;
  Index scale_stride = 0;
  const Byte* zeros = nullptr;
  Index zero_stride = 0;
  const Byte* column_groups = nullptr;
  const float* divisor = nullptr;  // of the whole weight
  Encoding encoding = {};
  Index rows = 0;
  Dtype scale_dtype = {};
  Index scales_a_row = 0;
  Index group_shift = 0;  // an int4 scale covers 32 << group_shift columns

  K3_INLINE Row row(Index index) const {
    return {values + index * stride, scales + index * scale_stride};
  }
};

}  // namespace k3
