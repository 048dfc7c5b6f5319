// Reads and multiplies as fast as this machine can, to give the benchmarks an upper limit.
#include "ops/ops.h"
#include "ops/parallel.h"
#include "simd/tile.h"

namespace k3::K3_ISA {
namespace {

// A core keeps more reads in flight when it follows several streams.
constexpr int kStreams = 8;
constexpr Index kPrefetchBytes = 1024;

template <bool Paired>
float multiply_add(Index count, float value) {
  constexpr int kChains = 2 * kTileRows;
  Vec factor = splat(value), chains[kChains];
  if (Paired) factor = Vec(Bits(factor) | Bits(factor) >> 16);
  K3_UNROLL for (int c = 0; c < kChains; ++c) chains[c] = splat(c);
  for (Index round = count / (kChains * kLanes * (1 + Paired)); round > 0; --round) {
    K3_UNROLL for (int c = 0; c < kChains; ++c) {
      if (Paired) add_product<Paired>(chains[c], factor, factor);
      if (!Paired) chains[c] = fma(chains[c], factor, factor);
    }
  }
  float total = 0;
  K3_UNROLL for (int c = 0; c < kChains; ++c) total += sum(chains[c] - float(c));
  return total;
}

}  // namespace

void read_limit(const ReadLimitArgs& args, int threads) {
  constexpr Index kLine = kCacheLine / sizeof(float);
  const Index width = args.x.shape[1], run = width / (kStreams * kLine) * kLine;
  parallel_for(args.x.shape[0], threads, [&](Index row, int) {
    const float* x = args.x.at<float>(row);
    Vec totals[kStreams] = {};
    for (Index line = 0; line < run; line += kLine) {
      K3_UNROLL for (int s = 0; s < kStreams; ++s) {
        const float* source = x + s * run + line;
        prefetch_to_l2(source, kPrefetchBytes);
        K3_UNROLL for (int i = 0; i < kLine; i += kLanes) totals[s] += load(source + i);
      }
    }
    float total = 0;
    for (Index i = kStreams * run; i < width; ++i) total += x[i];
    K3_UNROLL for (int s = 0; s < kStreams; ++s) total += sum(totals[s]);
    *args.out.at<float>(row) = total;
  });
}

void fma_limit(const FmaLimitArgs& args, int threads) {
  const auto multiply = args.paired ? multiply_add<kHasPairs> : multiply_add<false>;
  parallel_for(args.out.shape[0], threads, [&](Index task, int) {
    *args.out.at<float>(task) = multiply(args.count, args.factor);
  });
}

}  // namespace k3::K3_ISA
