// One mixing site. A token's sources come from memory once, to be scored, and from cache to be
// mixed.
#include "ops/ops.h"
#include "ops/parallel.h"
#include "scratch.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

template <class T>
float score(const T* source, const float* query, Index width, float eps) {
  constexpr int kChains = 4;
  Vec dots[kChains] = {}, squares[kChains] = {};
  const auto add = [&](int chain, Index i, Index n) K3_INLINE_LAMBDA {
    const Vec v = load(source + i, n);
    dots[chain] = fma(v, load(query + i, n), dots[chain]);
    squares[chain] = fma(v, v, squares[chain]);
  };
  Index done = 0;
  for (; done + kChains * kLanes <= width; done += kChains * kLanes) {
    prefetch(source + done, 1024);
    K3_UNROLL for (int c = 0; c < kChains; ++c) add(c, done + c * kLanes, kLanes);
  }
  for_each_vector(width - done, [&](Index i, Index n) K3_INLINE_LAMBDA { add(0, done + i, n); });
  const auto total = [](const Vec* v) { return sum((v[0] + v[1]) + (v[2] + v[3])); };
  return total(dots) * inverse_sqrt(total(squares) / width + eps);
}

void softmax(float* scores, Index count) {
  float best = -kInfinity, total = 0;
  for (Index j = 0; j < count; ++j) best = scores[j] > best ? scores[j] : best;
  for (Index j = 0; j < count; ++j) total += scores[j] = exp(splat(scores[j] - best))[0];
  for (Index j = 0; j < count; ++j) scores[j] /= total;
}

template <class T>
void mix_token(const AttnResArgs& args, Index token, float* mixed, float* shares) {
  const Index width = args.out.shape[1], banked = args.banked;
  const float* query = args.query.at<float>();
  T* running = args.running_sum.at<T>(token);

  if (args.delta.data) {
    const T* delta = args.delta.at<T>(token);
    for_each_vector(width, [&](Index i, Index n) K3_INLINE_LAMBDA {
      store(running + i, load(running + i, n) + load(delta + i, n), n);
    });
  }

  if (banked == 0) {
    convert(mixed, running, width);
  } else {
    for (Index j = 0; j < banked; ++j) {
      shares[j] = score(args.bank.at<T>(token, j), query, width, args.eps);
    }
    shares[banked] = score(running, query, width, args.eps);
    softmax(shares, banked + 1);

    const Byte* bank = args.bank.at(token);
    const Index stride = args.bank.stride[1];
    for_each_vector(width, [&](Index i, Index n) K3_INLINE_LAMBDA {
      Vec total = shares[banked] * load(running + i, n);
      for (Index j = 0; j < banked; ++j) {
        const T* entry = reinterpret_cast<const T*>(bank + j * stride);
        total = fma(splat(shares[j]), load(entry + i, n), total);
      }
      store(mixed + i, round_to<T>(total), n);
    });
  }
  normalize(args.out.at<T>(token), mixed, args.norm_weight.at<float>(), width, args.eps);

  if (args.appends) {
    __builtin_memcpy(args.bank.at(token, banked), running, width * sizeof(T));
    __builtin_memset(running, 0, width * sizeof(T));
  }
}

}  // namespace

void attn_res(const AttnResArgs& args, int threads) {
  const Index tokens = args.out.shape[0], width = args.out.shape[1], sources = args.banked + 1;
  const Index floats = round_up(width + sources, kCacheLine);
  const Scratch<float> scratch(threads * floats);
  with_type(args.out.dtype, [&](auto type) {
    parallel_rows(tokens, sources * width, threads, [&](Index token, int thread) {
      float* mixed = scratch + thread * floats;
      mix_token<decltype(type)>(args, token, mixed, mixed + width);
    });
  });
}

}  // namespace k3::K3_ISA
