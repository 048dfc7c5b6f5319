#include "ops/mla_attend.h"

#include "simd/denormals.h"
#include "simd/fp8.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

constexpr int kSteps = 8;  // unrolled by hand, as GCC spills the tile when it unrolls
constexpr Index kKeyBlock = 48;

struct Panel {
  float *sums, *best, *total;
};

// Turns scores into weights. Returns the factor that brings earlier sums to the new maximum.
K3_INLINE Vec weigh(const Panel& panel, float* scores, Index count, int lane) {
  const Vec before = load(panel.best + lane);
  Vec best = before;
  for (Index k = 0; k < count; ++k) best = max(best, load(scores + k * kPanel + lane));

  Vec total = {};
  for (Index k = 0; k < count; ++k) {
    const Vec weight = exp(load(scores + k * kPanel + lane) - best);
    store(scores + k * kPanel + lane, weight);
    total += weight;
  }
  const Vec shrink = exp(before - best);
  store(panel.best + lane, best);
  store(panel.total + lane, fma(load(panel.total + lane), shrink, total));
  return shrink;
}

// Cached rows to fetch for the next block. They lie anywhere, so the CPU cannot guess them.
struct Upcoming {
  const Byte* rows[kKeyBlock];
  Index count, row_bytes, fetched = 0;

  K3_INLINE void fetch_one() {
    if (fetched < count) prefetch_bytes(rows[fetched++], row_bytes);
  }
};

template <int Vectors>
__attribute__((noinline)) void score_tile(float* scores, const float* keys, Index stride,
                                          const float* queries, Index width) {
  Tile<kTileRows, Vectors> tile;
  Index done = 0;
  for (; done + kSteps <= width; done += kSteps) {
    K3_UNROLL for (int i = 0; i < kSteps; ++i) {
      tile.add_outer(keys + done + i, stride, queries + (done + i) * kPanel);
    }
  }
  for (; done < width; ++done) tile.add_outer(keys + done, stride, queries + done * kPanel);
  tile.store_to(scores, kPanel);
}

template <int Vectors>
__attribute__((noinline)) void sum_tile(float* sums, const float* values, Index stride,
                                        const float* weights, Index count, const Vec* shrink) {
  K3_UNROLL for (int r = 0; r < kTileRows; ++r) prefetch(sums + r * kPanel);
  Tile<kTileRows, Vectors> tile;
  for (Index key = 0; key < count; ++key) {
    tile.add_outer(values + key * stride, 1, weights + key * kPanel);
  }
  K3_UNROLL for (int r = 0; r < kTileRows; ++r) {
    K3_UNROLL for (int v = 0; v < Vectors; ++v) {
      float* target = sums + r * kPanel + v * kLanes;
      store(target, fma(load(target), shrink[v], tile.sums[r][v]));
    }
  }
}

template <int Vectors>
void score_block(const Attention& layout, float* scores, const float* queries, const float* keys,
                 Index count) {
  const Index stride = layout.key_stride();
  for (Index key = 0; key < count; key += kTileRows) {
    score_tile<Vectors>(scores + key * kPanel, keys + key * stride, stride, queries, layout.width);
  }
}

template <int Vectors>
void sum_block(const Attention& layout, const Panel& panel, float* scores, const float* keys,
               Index count, Upcoming& upcoming) {
  Vec shrink[Vectors];
  for (int v = 0; v < Vectors; ++v) shrink[v] = weigh(panel, scores, count, v * kLanes);

  const Index stride = layout.key_stride();
  for (Index row = 0; row < layout.sum_rows(); row += kTileRows) {
    if (row / kTileRows % 3 == 0) upcoming.fetch_one();  // spread out, so that none waits
    sum_tile<Vectors>(panel.sums + row * kPanel, keys + row, stride, scores, count, shrink);
  }
}

auto scorer(Index heads) { return heads > kLanes ? score_block<2> : score_block<1>; }
auto summer(Index heads) { return heads > kLanes ? sum_block<2> : sum_block<1>; }

Panel panel_of(const Attention& layout, float* result) {
  float* best = result + layout.sum_rows() * kPanel;
  return {result, best, best + kPanel};
}

void clear(const Attention& layout, float* result) {
  fill_zero(result, layout.result_floats());
  for (int lane = 0; lane < kPanel; ++lane) panel_of(layout, result).best[lane] = -kInfinity;
}

// Widens the keys into `block`, kKeyBlock at a time, and calls body(done, count, upcoming) for each.
template <class Body>
void for_each_block(const Attention& layout, Index sequence, Range keys, float* block, Body body) {
  const FlushDenormals flush;
  const Tensor& pages = layout.args.pages;
  const Index stride = layout.key_stride(), width = layout.width;
  const auto row_at = [&](Index position) {
    return cached_row(layout.args, sequence, position) + layout.first_column * pages.stride[2];
  };
  for (Index start = keys.start; start < keys.end(); start += kKeyBlock) {
    const Index count = min(kKeyBlock, keys.end() - start);
    // Tiles overhang the last key and the last column. What they make of those goes unused.
    for (Index k = 0; k < round_up(count, kTileRows); ++k) {
      const Byte* row = row_at(start + min(k, count - 1));
      if (pages.dtype == Dtype::kFp8) {
        read_fp8_row(block + k * stride, row, width);
      } else {
        read_row(block + k * stride, row, pages.dtype, width);
      }
      if (width < layout.sum_rows()) fill_zero(block + k * stride + width, stride - width);
    }
    Upcoming upcoming;
    upcoming.count = min(kKeyBlock, keys.end() - start - count);
    upcoming.row_bytes = width * pages.stride[2];
    for (Index k = 0; k < upcoming.count; ++k) upcoming.rows[k] = row_at(start + count + k);
    body(start - keys.start, count, upcoming);
  }
}

}  // namespace

Index Attention::scratch_floats() const { return kKeyBlock * key_stride(); }

void Attention::run(float* results, const float* queries, Index heads, Index sequence, Range keys,
                    float* block) const {
  const Index panels = ceil_div(heads, kPanel);
  for (Index p = 0; p < panels; ++p) clear(*this, results + p * result_floats());
  for_each_block(*this, sequence, keys, block, [&](Index, Index count, Upcoming& upcoming) {
    alignas(kCacheLine) float scores[kKeyBlock * kPanel];
    for (Index p = 0; p < panels; ++p) {
      const Panel panel = panel_of(*this, results + p * result_floats());
      scorer(heads - p * kPanel)(*this, scores, queries + p * query_floats(), block, count);
      summer(heads - p * kPanel)(*this, panel, scores, block, count, upcoming);
    }
  });
}

void Attention::score(float* scores, const float* queries, Index heads, Index sequence, Range keys,
                      float* block) const {
  for_each_block(*this, sequence, keys, block, [&](Index done, Index count, Upcoming&) {
    scorer(heads)(*this, scores + done * kPanel, queries, block, count);
  });
}

void Attention::sum(float* result, const float* scores, Index heads, Index sequence, Range keys,
                    float* block) const {
  clear(*this, result);
  for_each_block(*this, sequence, keys, block, [&](Index done, Index count, Upcoming& upcoming) {
    alignas(kCacheLine) float weights[kKeyBlock * kPanel];  // other strips need the scores too
    __builtin_memcpy(weights, scores + done * kPanel, count * kPanel * sizeof(float));
    summer(heads)(*this, panel_of(*this, result), weights, block, count, upcoming);
  });
}

void Attention::merge(float* kept, const float* later) const {
  const Index best_at = sum_rows() * kPanel;
  Vec old_share[2], new_share[2];
  for (int v = 0; v < 2; ++v) {
    const Vec before = load(kept + best_at + v * kLanes),
              after = load(later + best_at + v * kLanes);
    const Vec best = max(before, after);
    old_share[v] = exp(before - best);
    new_share[v] = exp(after - best);
    store(kept + best_at + v * kLanes, best);
  }
  const auto add_row = [&](Index start) K3_INLINE_LAMBDA {
    K3_UNROLL for (int v = 0; v < 2; ++v) {
      const Index i = start + v * kLanes;
      store(kept + i, fma(new_share[v], load(later + i), old_share[v] * load(kept + i)));
    }
  };
  for (Index start = 0; start < best_at; start += kPanel) add_row(start);
  add_row(best_at + kPanel);
}

void Attention::finish(float* means, Index stride, const float* result, Index heads) const {
  const float* totals = result + (sum_rows() + 1) * kPanel;
  for (Index head = 0; head < heads; ++head) {
    const float scale = 1 / totals[head];
    for (Index i = 0; i < rank; ++i) means[head * stride + i] = result[i * kPanel + head] * scale;
  }
}

}  // namespace k3::K3_ISA
