// Runs one AttnRes site in two phases. The first reduces the bank to a *summary* for this site, and
// for a few later ones while the bank is in cache. The second merges the running sum into the
// summary, as online softmax does. A summary has the same bits whichever site made it.
#include "ops/ops.h"
#include "ops/parallel.h"
#include "scratch.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

constexpr int kMaxSites = 4;  // `_MAX_AHEAD` + 1 in attn_res/cpu.py
constexpr int kChains = 2;
constexpr Index kPrefetchBytes = 1024;

// A summary is Σ exp(score - best) · entry, followed by these two.
enum Trailer { kBest, kTotal, kTrailerSize };

// Calls body(chain, start, count) for each vector of a row, with the chains taking turns.
template <class Body>
K3_INLINE void for_each_chained(Index size, Body body) {
  Index done = 0;
  for (; done + kChains * kLanes <= size; done += kChains * kLanes) {
    K3_UNROLL for (int chain = 0; chain < kChains; ++chain) {
      body(chain, done + chain * kLanes, kLanes);
    }
  }
  for_each_vector(size - done, [&](Index i, Index n) K3_INLINE_LAMBDA { body(0, done + i, n); });
}

template <int Sites, class T>
void score(float* scores, const T* source, const AttnResArgs& args) {
  const Index width = args.out.shape[1];
  Vec dots[Sites][kChains] = {}, squares[kChains] = {};
  for_each_chained(width, [&](int chain, Index i, Index n) K3_INLINE_LAMBDA {
    if (chain == 0) prefetch(source + i, kPrefetchBytes);
    const Vec v = load(source + i, n);
    squares[chain] = fma(v, v, squares[chain]);
    K3_UNROLL for (int s = 0; s < Sites; ++s) {
      dots[s][chain] = fma(v, load(args.queries.at<float>(s) + i, n), dots[s][chain]);
    }
  });
  const float scale = inverse_sqrt(sum(squares[0] + squares[1]) / width + float(args.eps));
  K3_UNROLL for (int s = 0; s < Sites; ++s) scores[s] = sum(dots[s][0] + dots[s][1]) * scale;
}

// `own` takes this site's summary. `shares` has room for [banked][Sites].
template <int Sites, class T>
void summarize(const AttnResArgs& args, Index token, float* own, float* shares) {
  const Index width = args.out.shape[1], banked = args.banked;
  const Tensor bank = args.bank;  // a copy, which no store can alias
  for (Index j = 0; j < banked; ++j) score<Sites>(shares + j * Sites, bank.at<T>(token, j), args);

  float* summaries[Sites];
  K3_UNROLL for (int s = 0; s < Sites; ++s) {
    summaries[s] = s == 0 ? own : args.ahead.at<float>(token, s - 1);
    Vec best = splat(-kInfinity);
    float total = 0;
    for (Index j = 0; j < banked; ++j) best = max(best, splat(shares[j * Sites + s]));
    for (Index j = 0; j < banked; ++j) {
      float& share = shares[j * Sites + s];
      total += share = exp(share - best)[0];
    }
    summaries[s][width + kBest] = best[0];
    summaries[s][width + kTotal] = total;
  }

  const auto add_up = [&](int vectors, Index i, Index n) K3_INLINE_LAMBDA {
    Vec totals[Sites][kChains] = {};
    for (Index j = 0; j < banked; ++j) {
      K3_UNROLL for (int v = 0; v < vectors; ++v) {
        const Vec entry = load(bank.at<T>(token, j) + i + v * kLanes, n);
        K3_UNROLL for (int s = 0; s < Sites; ++s) {
          totals[s][v] = fma(splat(shares[j * Sites + s]), entry, totals[s][v]);
        }
      }
    }
    K3_UNROLL for (int s = 0; s < Sites; ++s) {
      K3_UNROLL for (int v = 0; v < vectors; ++v) {
        store(summaries[s] + i + v * kLanes, totals[s][v], n);
      }
    }
  };
  Index done = 0;
  for (; done + kChains * kLanes <= width; done += kChains * kLanes) add_up(kChains, done, kLanes);
  for_each_vector(width - done, [&](Index i, Index n) K3_INLINE_LAMBDA { add_up(1, done + i, n); });
}

template <class T>
void merge(float* mixed, const float* summary, const T* running, const AttnResArgs& args) {
  const Index width = args.out.shape[1];
  float latest;
  score<1>(&latest, running, args);
  const Vec best = max(splat(summary[width + kBest]), splat(latest));
  const Vec earlier = exp(summary[width + kBest] - best), own = exp(latest - best);
  const Vec total = earlier * summary[width + kTotal] + own;
  const Vec summary_share = earlier / total, running_share = own / total;
  for_each_vector(width, [&](Index i, Index n) K3_INLINE_LAMBDA {
    const Vec mix = fma(summary_share, load(summary + i, n), running_share * load(running + i, n));
    store(mixed + i, round_to<T>(mix), n);
  });
}

template <class T>
void mix_token(const AttnResArgs& args, Index token, float* mixed, float* shares) {
  const Index width = args.out.shape[1];
  T* running = args.running_sum.at<T>(token);
  const float* summary = args.prepared.data ? args.prepared.at<float>(token) : mixed;

  if (args.delta.data) {
    const T* delta = args.delta.at<T>(token);
    for_each_vector(width, [&](Index i, Index n) K3_INLINE_LAMBDA {
      prefetch(summary + i);
      store(running + i, load(running + i, n) + load(delta + i, n), n);
    });
  }

  if (args.banked == 0) {
    convert(mixed, running, width);
  } else {
    constexpr decltype(&summarize<1, T>) kBySites[kMaxSites] = {summarize<1, T>, summarize<2, T>,
                                                                summarize<3, T>, summarize<4, T>};
    if (!args.prepared.data) kBySites[args.queries.shape[0] - 1](args, token, mixed, shares);
    merge(mixed, summary, running, args);
  }
  normalize(args.out.at<T>(token), mixed, args.norm_weight.at<float>(), width, args.eps);

  if (args.appends) {
    __builtin_memcpy(args.bank.at(token, args.banked), running, width * sizeof(T));
    __builtin_memset(running, 0, width * sizeof(T));
  }
}

}  // namespace

void attn_res(const AttnResArgs& args, int threads) {
  const Index tokens = args.out.shape[0], width = args.out.shape[1];
  const Index floats = round_up(width + kTrailerSize + args.banked * kMaxSites, kCacheLine);
  const Scratch<float> scratch(threads * floats);
  with_type(args.out.dtype, [&](auto type) {
    parallel_rows(tokens, (args.banked + 1) * width, threads, [&](Index token, int thread) {
      float* mixed = scratch + thread * floats;
      mix_token<decltype(type)>(args, token, mixed, mixed + width + kTrailerSize);
    });
  });
}

}  // namespace k3::K3_ISA
