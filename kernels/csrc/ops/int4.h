// Decodes int4. Its scales come in three dtypes and any group size, with or without zero points. So
// a row's are first widened into one form, and a single decoder serves them all.
#pragma once

#include "ops/decoded.h"

namespace k3::K3_ISA {

using Integers = std::int32_t __attribute__((vector_size(sizeof(Vec))));

K3_INLINE Bits lane_numbers() {
  Bits numbers = {};
  K3_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

K3_INLINE Vec widen_fp16(const void* source) {
  const Bits bits = Bits(widen_bf16(source)), size = bits << 1 >> 17;
  const Vec tiny = __builtin_convertvector(Integers(size), Vec) * 0x1p-24f;
  const Bits normal = (size << 13) + (112 << 23);
  const Bits finite = size < 0x400 ? Bits(tiny) : normal;
  return Vec((size < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x80000000));
}

// One row's scales and zero points, kLanes at a time. Lanes past the row's end hold anything.
class Int4Scales {
 public:
  K3_INLINE Int4Scales(const Matrix& weight, Index row) : weight_(weight), row_(row) {}

  K3_INLINE Vec scales(Index first) const {
    const Dtype dtype = weight_.scale_dtype;
    const Index item = dtype == Dtype::kFloat32 ? 4 : 2;
    Vec spare;
    const void* source =
        readable(spare, weight_.scales, weight_.scale_stride, row_, weight_.rows, first, item);
    if (dtype == Dtype::kBfloat16) return widen_bf16(source);
    return dtype == Dtype::kFloat32 ? load(static_cast<const float*>(source)) : widen_fp16(source);
  }

  K3_INLINE Bits zeros(Index first) const {
    if (!weight_.zeros) return 8 + Bits{};
    Vec spare;
    const void* source = readable(spare, weight_.zeros, weight_.zero_stride, row_ >> 3,
                                  (weight_.rows + 7) >> 3, first, 4);
    return Bits(load(static_cast<const float*>(source))) >> std::uint32_t(4 * (row_ & 7)) & 15;
  }

 private:
  // A load may run on into later rows. Where it would pass the last one, it gets a copy.
  K3_INLINE const void* readable(Vec& spare, const Byte* base, Index stride, Index row, Index rows,
                                 Index first, Index item) const {
    const Byte* source = base + row * stride + first * item;
    const Index left = (rows - 1 - row) * stride + (weight_.scales_a_row - first) * item;
    if (__builtin_expect(left >= kLanes * item, true)) return source;
    spare = Vec{};
    __builtin_memcpy(&spare, source, left);
    return &spare;
  }

  const Matrix& weight_;
  const Index row_;
};

struct Int4Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup / 2, kScaleBytes = sizeof(Bf16);
  static constexpr bool kSharesDecoding = true;
  static constexpr Index kMaxRun = 128;

  // Gives each group of 32 columns an fp32 scale, and kSlots words later its zero point.
  struct Reader {
    static constexpr Index kSlots = kMaxRun + kLanes;
    alignas(kCacheLine) float words[2 * kSlots];

    K3_INLINE Row open(const Matrix& weight, Index row, Index first, Index count) {
      const Int4Scales stored(weight, row);
      const Index start = first & -kLanes, shift = weight.group_shift;
      const Bits sources = lane_numbers() >> std::uint32_t(shift);
      for (Index group = start; group < first + count; group += kLanes) {
        float* target = words + (group - start);
        store(target, pick(stored.scales(group >> shift), Vec(sources)));
        store(target + kSlots, pick(Vec(stored.zeros(group >> shift)), Vec(sources)));
      }
      return {weight.row(row).values,
              reinterpret_cast<const Byte*>(beyond(words, -start * Index(sizeof(float))))};
    }
  };

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    const float* scale = reinterpret_cast<const float*>(row.scales) + group;
    std::uint32_t zero;
    __builtin_memcpy(&zero, scale + Reader::kSlots, sizeof zero);
    return look_up_scaled<Int4Palettes>(row.values + group * kGroupBytes, zero, *scale, part);
  }

  static constexpr int column(int place) { return look_up_column(place / kLanes, place % kLanes); }
};

// Any column may belong to any group, so each weight fetches its own scale.
struct ReorderedInt4Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup / 2, kScaleBytes = sizeof(Bf16);
  static constexpr bool kSharesDecoding = false, kStreams = false;
  static constexpr Index kMaxScales = 2048;

  struct Reader {
    alignas(kCacheLine) float scales[kMaxScales], zeros[kMaxScales];
    const Byte* column_groups;
    std::uint32_t groups;

    K3_INLINE Row open(const Matrix& weight, Index row, Index, Index) {
      const Int4Scales stored(weight, row);
      column_groups = weight.column_groups;
      groups = weight.scales_a_row;
      for (Index group = 0; group < groups; group += kLanes) {
        store(scales + group, stored.scales(group));
        store(zeros + group, __builtin_convertvector(Integers(stored.zeros(group)), Vec));
      }
      return {weight.row(row).values, reinterpret_cast<const Byte*>(this)};
    }

    // A few shuffles are faster than a load for each lane. No index can reach past the table.
    K3_INLINE Vec fetch(const float* table, Bits indices) const {
      Vec found = {};
      if (groups > 6 * kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) {
          found[lane] = table[min(indices[lane], groups - 1)];
        }
        return found;
      }
      for (std::uint32_t first = 0; first < groups; first += kLanes) {
        found = indices >= first ? pick(load(table + first), Vec(indices)) : found;
      }
      return found;
    }
  };

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    const Reader& reader = *reinterpret_cast<const Reader*>(row.scales);
    const Index column = group * kGroup + part * kLanes;
    const Bits indices = Bits(load(reinterpret_cast<const float*>(reader.column_groups) + column));
    const float* eights = reinterpret_cast<const float*>(row.values) + column / 8;
    const Bits lanes = lane_numbers();
    const Bits words = Bits(lanes < 8 ? splat_bits(eights) : splat_bits(eights + kLanes / 16));
    const Bits codes = words >> ((lanes + part * kLanes) % 8 * 4) & 15;
    const Vec centred =
        __builtin_convertvector(Integers(codes), Vec) - reader.fetch(reader.zeros, indices);
    return centred * reader.fetch(reader.scales, indices);
  }

  static constexpr int column(int place) { return place; }
};

}  // namespace k3::K3_ISA
