// Picks each token's experts, best first. Of two equal scores, the lower id wins.
#include "ops/ops.h"
#include "ops/parallel.h"
#include "scratch.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

// Leaves the indices of the `count` largest values in `best`, in order. No value may be NaN.
void find_largest(std::int32_t* best, Index count, const float* values, Index size) {
  for (Index i = 0; i < size; ++i) {
    Index place = min(i, count);
    for (; place > 0 && values[i] > values[best[place - 1]]; --place) {
      if (place < count) best[place] = best[place - 1];
    }
    if (place < count) best[place] = i;
  }
}

// `strengths` and `order` have room for every group.
void drop_weak_groups(float* biased, float* strengths, std::int32_t* order, const RouteArgs& args) {
  const Index size = args.logits.shape[1] / args.groups;
  for (Index group = 0; group < args.groups; ++group) {
    const float* members = biased + group * size;
    std::int32_t two[2] = {};
    find_largest(two, 2, members, size);
    const float strength = members[two[0]] + members[two[1]];
    strengths[group] = strength == strength ? strength : kInfinity;
  }
  find_largest(order, args.groups, strengths, args.groups);
  for (Index rank = args.top_groups; rank < args.groups; ++rank) {
    for (Index i = 0; i < size; ++i) biased[order[rank] * size + i] = -kInfinity;
  }
}

}  // namespace

void renumber(const RenumberArgs& args, int) {
  for (Index token = 0; token < args.ids.shape[0]; ++token) {
    for (Index j = 0; j < args.ids.shape[1]; ++j) {
      *args.out.at<std::int32_t>(token, j) = args.ids.int32(token, j) - args.first;
    }
  }
}

void route(const RouteArgs& args, int threads) {
  const Index experts = args.logits.shape[1], top_k = args.ids.shape[1];
  const Index floats = round_up(2 * experts + args.groups, kCacheLine);
  const Scratch<float> scratch(threads * floats);
  const Scratch<std::int32_t> orders(threads * args.groups);

  parallel_rows(args.logits.shape[0], experts, threads, [&](Index token, int thread) {
    float *scores = scratch + thread * floats, *biased = scores + experts;
    for_each_vector(experts, [&](Index i, Index n) K3_INLINE_LAMBDA {
      const Vec score = sigmoid(load(args.logits.at<float>(token) + i, n));
      const Vec total = score + load(args.bias.at<float>() + i, n);
      store(scores + i, score, n);
      // NaN is picked first, so that it shows in the weights.
      store(biased + i, total == total ? total : splat(kInfinity), n);
    });
    if (args.top_groups < args.groups) {
      drop_weak_groups(biased, biased + experts, orders + thread * args.groups, args);
    }

    std::int32_t* ids = args.ids.at<std::int32_t>(token);
    find_largest(ids, top_k, biased, experts);
    float total = 0;
    for (Index j = 0; j < top_k; ++j) total += scores[ids[j]];
    const float divisor = args.renormalize ? total + 1e-20f : 1;
    for (Index j = 0; j < top_k; ++j) {
      *args.weights.at<float>(token, j) = scores[ids[j]] / divisor * float(args.scale);
    }
  });
}

}  // namespace k3::K3_ISA
