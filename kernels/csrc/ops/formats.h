// Decodes each format in which weights are stored. Products read a group of columns at a time, so a
// new format needs only a struct here, and a line in `with_format`.
//
// A group decodes to 32-bit words. A word is one fp32 value or, in a *paired* format, two in bf16.
// `column(place)` says which column the value at each place came from.
#pragma once

#include "ops/decoded.h"
#include "ops/int4.h"

namespace k3::K3_ISA {

struct Fp32Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup * sizeof(float), kScaleBytes = 0;
  static constexpr bool kSharesDecoding = false;

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    return load(reinterpret_cast<const float*>(row.values) + group * kGroup + part * kLanes);
  }

  static constexpr int column(int place) { return place; }
};

// A lane's word holds two values, and a shift or a mask widens either with no shuffle.
struct Bf16Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup * sizeof(Bf16), kScaleBytes = 0;
  static constexpr bool kSharesDecoding = false;

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    Bits pairs;
    __builtin_memcpy(&pairs, row.values + group * kGroupBytes + part / 2 * sizeof pairs,
                     sizeof pairs);
    return Vec(part % 2 ? pairs & 0xffff0000 : pairs << 16);
  }

  static constexpr int column(int place) {
    const int part = place / kLanes, lane = place % kLanes;
    return part / 2 * 2 * kLanes + 2 * lane + part % 2;
  }
};

struct Mxfp4Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup / 2, kScaleBytes = 1;
  static constexpr bool kSharesDecoding = true;

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    return look_up<Mxfp4Palettes>(row.values + group * kGroupBytes,
                                  Index(row.scales[group]) * kPaletteBytes, part);
  }

  static constexpr int column(int place) { return look_up_column(place / kLanes, place % kLanes); }
};

// `multiply` divides the sums by the weight's divisor.
struct Nvfp4Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup / 2, kScaleBytes = 2;
  static constexpr bool kSharesDecoding = true;

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    const Index first = row.scales[2 * group], second = row.scales[2 * group + 1];
    return look_up_halves<Nvfp4Palettes>(row.values + group * kGroupBytes, first * kPaletteBytes,
                                         second * kPaletteBytes, part);
  }

  static constexpr int column(int place) { return halves_column(place / kLanes, place % kLanes); }
};

// A bf16 scale times an int8 is exact in fp32.
struct Int8Format : Decoded<false> {
  static constexpr Index kGroupBytes = kGroup, kScaleBytes = sizeof(Bf16);
  static constexpr bool kSharesDecoding = false;

  static K3_INLINE Vec decode(Row row, Index group, int part) {
    using Halves = std::uint16_t __attribute__((vector_size(sizeof(Vec))));
    const Halves scale = reinterpret_cast<const std::uint16_t*>(row.scales)[group] + Halves{};
    return widen_int8(row.values + group * kGroupBytes + part * kLanes) * Vec(Bits(scale) << 16);
  }

  static constexpr int column(int place) { return place; }
};

#ifdef K3_HAS_PAIRS
struct Bf16Pairs : Decoded<true> {
  static constexpr Index kGroupBytes = Bf16Format::kGroupBytes, kScaleBytes = 0;
  static constexpr bool kSharesDecoding = false;

  static K3_INLINE Vec decode(Row row, Index group, int) {
    return load(reinterpret_cast<const float*>(row.values + group * kGroupBytes));
  }

  static constexpr int column(int place) { return place; }
};

struct Mxfp4Pairs : Decoded<true> {
  static constexpr Index kGroupBytes = Mxfp4Format::kGroupBytes, kScaleBytes = 1;
  static constexpr bool kSharesDecoding = false;

  static K3_INLINE Vec decode(Row row, Index group, int) {
    return decode_mxfp4_pairs(row.values + group * kGroupBytes, row.scales[group]);
  }

  static constexpr int column(int place) { return mxfp4_pair_column(place); }
};

// The only format that rounds: each value times its scale becomes a bf16.
struct Int8Pairs : Decoded<true> {
  static constexpr Index kGroupBytes = kGroup, kScaleBytes = Int8Format::kScaleBytes;
  static constexpr bool kSharesDecoding = false;

  static K3_INLINE Vec decode(Row row, Index group, int) {
    return pair_up(Int8Format::decode(row, group, 0), Int8Format::decode(row, group, 1));
  }

  static constexpr int column(int place) { return place; }
};
#endif

constexpr bool has_pairs(Encoding encoding) {
  return kHasPairs && (encoding == Encoding::kBfloat16 || encoding == Encoding::kInt8 ||
                       encoding == Encoding::kMxfp4);
}

// Calls body with the encoding's format, whose type is what matters.
template <class Body>
K3_INLINE void with_format(Encoding encoding, [[maybe_unused]] bool paired, Body body) {
#ifdef K3_HAS_PAIRS
  if (paired && encoding == Encoding::kMxfp4) return body(Mxfp4Pairs{});
  if (paired) return encoding == Encoding::kInt8 ? body(Int8Pairs{}) : body(Bf16Pairs{});
#endif
  switch (encoding) {
    case Encoding::kFloat32:
      return body(Fp32Format{});
    case Encoding::kBfloat16:
      return body(Bf16Format{});
    case Encoding::kInt8:
      return body(Int8Format{});
    case Encoding::kMxfp4:
      return body(Mxfp4Format{});
    case Encoding::kNvfp4:
      return body(Nvfp4Format{});
    case Encoding::kInt4:
      return body(Int4Format<>{});
    case Encoding::kReorderedInt4:
      return body(ReorderedInt4Format<>{});
    case Encoding::kIntegerMxfp4:
    case Encoding::kRoundedInt4:
    case Encoding::kIntegerInt4:
      return;
  }
}

// The groups that can be read in place. Scaled formats store their last group whole.
template <class Format>
constexpr Index whole_groups(Index columns) {
  return Format::kScaleBytes ? ceil_div(columns, kGroup) : columns / kGroup;
}

template <class Format>
K3_INLINE void prefetch_groups(Row row, Index first, Index count) {
  for (Index offset = 0; offset <= count * Format::kGroupBytes; offset += kCacheLine) {
    prefetch_to_l2(row.values, first * Format::kGroupBytes + offset);
  }
  if (Format::kScaleBytes) prefetch_to_l2(row.scales, (first + count) * Format::kScaleBytes - 1);
}

// A copy of the columns after a row's last whole group, filled up with zeros.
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
