// Decodes int4. Its scales come in three dtypes and any group size, with or without zero points. So
// a row's are first widened into one form, and a single decoder serves them all.
#pragma once

#include "ops/decoded.h"
#include "ops/parallel.h"

namespace k3::K3_ISA {

K3_INLINE Vec as_floats(Bits wholes) {
  using Integers = std::int32_t __attribute__((vector_size(sizeof(Vec))));
  return __builtin_convertvector(Integers(wholes), Vec);
}

K3_INLINE Bits lane_numbers() {
  Bits numbers = {};
  K3_UNROLL for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

K3_INLINE Vec widen_fp16(const void* source) {
  const Bits bits = Bits(widen_bf16(source)), size = bits << 1 >> 17;
  const Vec tiny = as_floats(size) * 0x1p-24f;
  const Bits normal = (size << 13) + (112 << 23);
  const Bits finite = size < 0x400 ? Bits(tiny) : normal;
  return Vec((size < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x80000000));
}

// Where a row's scales or zero points lie. A load of kLanes of them may run on into later rows.
// Near the last row it could not, so there it reads a copy.
template <int ItemBytes>
struct Items {
  const Byte* row;
  Index bytes_left;

  // Calls body(slot, source) for every kLanes-th slot, with the address of item `slot >> shift`.
  template <class Body>
  K3_INLINE void for_each(Range slots, Index shift, Body body) const {
    const bool roomy = ((slots.end() >> shift) + kLanes) * ItemBytes <= bytes_left;
    if (__builtin_expect(roomy, true) && shift == 0) {
      for (Index i = slots.start; i < slots.end(); i += kLanes) body(i, row + i * ItemBytes);
      return;
    }
    for (Index i = slots.start; i < slots.end(); i += kLanes) {
      const Index offset = (i >> shift) * ItemBytes;
      Vec spare;
      body(i, roomy ? row + offset : copy(spare, offset));
    }
  }

  __attribute__((cold, noinline)) const Byte* copy(Vec& spare, Index offset) const {
    spare = Vec{};
    __builtin_memcpy(&spare, row + offset, min(bytes_left - offset, sizeof spare));
    return reinterpret_cast<const Byte*>(&spare);
  }
};

// Calls body(slot, scales) with the scales from item `slot >> shift` on, widened.
template <class Body>
K3_INLINE void for_each_scales(const Matrix& weight, Index row, Range slots, Index shift,
                               Body body) {
  const Byte* source = weight.scales + row * weight.scale_stride;
  const Index later = (weight.rows - 1 - row) * weight.scale_stride, count = weight.scales_a_row;
  if (weight.scale_dtype == Dtype::kBfloat16) {
    Items<2>{source, later + 2 * count}.for_each(
        slots, shift,
        [&](Index slot, const void* at) K3_INLINE_LAMBDA { body(slot, widen_bf16(at)); });
  } else if (weight.scale_dtype == Dtype::kFloat16) {
    Items<2>{source, later + 2 * count}.for_each(
        slots, shift,
        [&](Index slot, const void* at) K3_INLINE_LAMBDA { body(slot, widen_fp16(at)); });
  } else {
    Items<4>{source, later + 4 * count}.for_each(slots, shift,
                                                 [&](Index slot, const void* at) K3_INLINE_LAMBDA {
                                                   body(slot, load(static_cast<const float*>(at)));
                                                 });
  }
}

// The same for zero points, of a weight that has them.
template <class Body>
K3_INLINE void for_each_zeros(const Matrix& weight, Index row, Range slots, Index shift,
                              Body body) {
  const Index later = (((weight.rows - 1) >> 3) - (row >> 3)) * weight.zero_stride;
  const Bits nibble = std::uint32_t(4 * (row & 7)) + Bits{};
  const Items<4> words = {weight.zeros + (row >> 3) * weight.zero_stride,
                          later + 4 * weight.scales_a_row};
  words.for_each(slots, shift, [&](Index slot, const void* at) K3_INLINE_LAMBDA {
    prefetch(at, weight.zero_stride);  // for the next eight rows
    body(slot, Bits(load(static_cast<const float*>(at))) >> nibble & 15);
  });
}

// How a palette follows from a scale and a zero point.
enum class Zeros {
  kAny,      // the zero point names a palette, which is then scaled
  kNone,     // so it is always the same one
  kOffsets,  // code · scale - zero · scale, in one fused step. Exact if scales have 16 bits
};

// A *slot* holds the scale of 2^Shift groups. With the default arguments this reads any weight. The
// variants are faster: with a Shift, an unrolled loop scales one palette for several groups.
template <int Shift = 0, Zeros How = Zeros::kAny>
struct Int4Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup / 2, kScaleBytes = sizeof(float) >> Shift;
  static constexpr bool kSharesDecoding = true;
  static constexpr Index kMaxRun = 128, kSlots = (kMaxRun >> Shift) + kLanes;

  // Widens each slot's scale to fp32, and puts its palette's place or offset kSlots words later.
  struct Reader {
    alignas(kCacheLine) float words[2 * kSlots];
    bool centred = How == Zeros::kNone;  // every palette is that of the zero point 8

    K3_INLINE Row open(const Matrix& weight, Index row, Index first, Index count) {
      const Index start = first >> Shift & -kLanes, shift = weight.group_shift - Shift;
      const Range slots = {start, ((first + count - 1) >> Shift) + 1 - start};
      float* const base = const_cast<float*>(beyond(words, -start * Index(sizeof(float))));
      const Row opened = {weight.row(row).values, reinterpret_cast<const Byte*>(base)};
      const Vec sources = Vec(lane_numbers() >> std::uint32_t(shift));
      const auto put = [&](Index slot, Vec items) K3_INLINE_LAMBDA {
        store(base + slot, shift ? pick(items, sources) : items);
      };
      for_each_scales(weight, row, slots, shift, put);
      if constexpr (How == Zeros::kOffsets) {
        for_each_zeros(weight, row, slots, 0, [&](Index slot, Bits zeros) K3_INLINE_LAMBDA {
          store(base + kSlots + slot, as_floats(-zeros) * load(base + slot));
        });
      } else if (How == Zeros::kAny && weight.zeros) {
        for_each_zeros(weight, row, slots, shift, [&](Index slot, Bits zeros) K3_INLINE_LAMBDA {
          put(kSlots + slot, Vec(zeros * kPaletteBytes));
        });
      } else if (!centred) {
        for (Index i = 0; i < kSlots; i += kLanes)
          store(words + kSlots + i, Vec(8 * kPaletteBytes + Bits{}));
        centred = true;
      }
      return opened;
    }
  };

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    const float* scale = reinterpret_cast<const float*>(row.scales) + (group >> Shift);
    if constexpr (How == Zeros::kOffsets) {
      const Vec values = fma(as_floats(lane_numbers()), splat(*scale), splat(scale[kSlots]));
      return pick(values, nibbles_of(row.values + group * kGroupBytes, part));
    }
    std::uint32_t palette = 8 * kPaletteBytes;
    if (How == Zeros::kAny) __builtin_memcpy(&palette, scale + kSlots, sizeof palette);
    return look_up_scaled<Int4Palettes>(row.values + group * kGroupBytes, palette, *scale, part);
  }

  static constexpr int column(int place) { return look_up_column(place / kLanes, place % kLanes); }

  template <class Body>
  static K3_INLINE bool with_variant(const Matrix& weight, Body body) {
    if (weight.group_shift > 1) {
      body(Int4Format<2>{});
    } else if (weight.group_shift == 1) {
      body(Int4Format<1>{});
    } else if (!weight.zeros) {
      body(Int4Format<0, Zeros::kNone>{});
    } else if (weight.scale_dtype != Dtype::kFloat32) {
      body(Int4Format<0, Zeros::kOffsets>{});
    } else {
      return false;
    }
    return true;
  }
};

// Any column may belong to any group, so each weight fetches its own scale. The variants read up to
// 32 · Pairs groups from pairs of registers, and know whether there are zero points.
template <int Pairs = 0, Zeros How = Zeros::kAny>
struct ReorderedInt4Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup / 2, kScaleBytes = sizeof(Bf16);
  static constexpr bool kSharesDecoding = false, kStreamsOnlyOne = true, kRowsMove = false;
  static constexpr Index kMaxScales = Pairs ? 2 * kLanes * Pairs : 2048;

  struct Reader {
    alignas(kCacheLine) float scales[kMaxScales], zeros[kMaxScales];
    const Byte* column_groups;
    std::uint32_t groups;
    bool centred;

    K3_INLINE Row open(const Matrix& weight, Index row, Index, Index) {
      column_groups = weight.column_groups;
      groups = weight.scales_a_row;
      centred = !weight.zeros;
      for_each_scales(weight, row, {0, groups}, 0,
                      [&](Index group, Vec some) K3_INLINE_LAMBDA { store(scales + group, some); });
      if (!centred) {
        for_each_zeros(weight, row, {0, groups}, 0, [&](Index group, Bits some) K3_INLINE_LAMBDA {
          store(zeros + group, as_floats(some));
        });
      }
      return {weight.row(row).values, reinterpret_cast<const Byte*>(this)};
    }

    // A few shuffles are faster than a load for each lane. No index can reach past the table.
    K3_INLINE Vec fetch(const float* table, Bits indices) const {
      Vec found = {};
      if constexpr (Pairs > 0) {
        K3_UNROLL for (std::uint32_t first = 0; first < kMaxScales; first += 2 * kLanes) {
          const Vec some = pick(load(table + first), load(table + first + kLanes), Vec(indices));
          found = indices >= first ? some : found;
        }
      } else if (groups > 8 * kLanes) {
        for (int lane = 0; lane < kLanes; ++lane) {
          found[lane] = table[min(indices[lane], groups - 1)];
        }
      } else {
        for (std::uint32_t first = 0; first < groups; first += kLanes) {
          found = indices >= first ? pick(load(table + first), Vec(indices)) : found;
        }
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
    const Bits codes = words >> ((lanes + part * kLanes) % 8 * 4);
    const Vec scales = reader.fetch(reader.scales, indices);
    if constexpr (How == Zeros::kNone) return pick(as_floats(lanes) - 8, Vec(codes)) * scales;
    const Vec zeros = reader.centred ? splat(8) : reader.fetch(reader.zeros, indices);
    return (as_floats(codes & 15) - zeros) * scales;
  }

  static constexpr int column(int place) { return place; }

  template <class Body>
  static K3_INLINE bool with_variant(const Matrix& weight, Body body) {
    const auto with_pairs = [&](auto centred, auto with_zeros) {
      weight.zeros ? body(with_zeros) : body(centred);
    };
    if (weight.scales_a_row <= 2 * kLanes) {
      with_pairs(ReorderedInt4Format<1, Zeros::kNone>{}, ReorderedInt4Format<1>{});
    } else if (weight.scales_a_row <= 8 * kLanes) {
      with_pairs(ReorderedInt4Format<4, Zeros::kNone>{}, ReorderedInt4Format<4>{});
    } else {
      return false;
    }
    return true;
  }
};

}  // namespace k3::K3_ISA
