// Rounds a weight to int8, as linear/int8.py specifies.
#include "ops/formats.h"
#include "ops/ops.h"
#include "ops/parallel.h"

namespace k3::K3_ISA {
namespace {

constexpr int kParts = Int8Format::kParts;

using Integers = std::int32_t __attribute__((vector_size(sizeof(Vec))));
using Bytes = std::int8_t __attribute__((vector_size(kLanes)));

// The value of the largest magnitude, or NaN if there is one. Of opposites, the negative wins.
K3_INLINE float find_peak(const Vec* parts) {
  // With the sign moved to the lowest bit, that is the largest unsigned integer.
  Bits keys = {};
  K3_UNROLL for (int p = 0; p < kParts; ++p) {
    const Bits key = Bits(parts[p]) << 1 | Bits(parts[p]) >> 31;
    keys = key > keys ? key : keys;
  }
  std::uint32_t key = 0;
  for (int lane = 0; lane < kLanes; ++lane) key = keys[lane] > key ? keys[lane] : key;
  const std::uint32_t bits = key >> 1 | key << 31;
  return load_one(&bits);
}

template <class T>
K3_INLINE void quantize_group(Byte* values, Bf16* stored_scale, const T* source, Index count) {
  Vec parts[kParts];
  K3_UNROLL for (int p = 0; p < kParts; ++p) {
    const Index n = min(kLanes, count - p * kLanes);
    parts[p] = n > 0 ? load(source + p * kLanes, n) : Vec{};
  }
  const Vec scale = round_to<Bf16>(splat(find_peak(parts) / -128));
  *stored_scale = Bf16(Bits(scale)[0] >> 16);

  K3_UNROLL for (int p = 0; p < kParts; ++p) {
    constexpr float kRounder = 0x1.8p23f;  // adding it leaves the nearest integer in the low bits
    Vec steps = parts[p] / scale;
    steps = steps == steps ? -max(-max(steps, splat(-128)), splat(-127)) : Vec{};
    const Bytes bytes = __builtin_convertvector(Integers(steps + kRounder), Bytes);
    __builtin_memcpy(values + p * kLanes, &bytes, sizeof bytes);
  }
}

}  // namespace

void quantize(const QuantizeArgs& args, int threads) {
  const Index width = args.weight.shape[1], whole = width / kGroup;
  with_type(args.weight.dtype, [&](auto type) {
    parallel_rows(args.weight.shape[0], width, threads, [&](Index row, int) {
      const auto* source = args.weight.at<decltype(type)>(row);
      Byte* values = args.values.at(row);
      Bf16* scales = args.scales.at<Bf16>(row);
      const auto convert_group = [&](Index group, Index count) K3_INLINE_LAMBDA {
        quantize_group(values + group * kGroup, scales + group, source + group * kGroup, count);
      };
      for (Index group = 0; group < whole; ++group) convert_group(group, kGroup);
      if (width % kGroup) convert_group(whole, width % kGroup);
    });
  });
}

}  // namespace k3::K3_ISA
