#include "ops/mla_attend.h"

#include "simd/denormals.h"
#include "simd/fp8.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

constexpr int kSteps = 8;  // unrolled by hand, as GCC spills the tile when it unrolls
constexpr Index kKeyBlock = 48;

struct Panel {
  const float* queries;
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
void attend_block(const Attention& layout, const Panel& panel, const float* keys, Index count,
                  Upcoming& upcoming) {
  const Index stride = layout.key_stride();
  alignas(kCacheLine) float scores[kKeyBlock * kPanel];
  for (Index key = 0; key < count; key += kTileRows) {
    score_tile<Vectors>(scores + key * kPanel, keys + key * stride, stride, panel.queries,
                        layout.width);
  }

  Vec shrink[Vectors];
  for (int v = 0; v < Vectors; ++v) shrink[v] = weigh(panel, scores, count, v * kLanes);

  for (Index row = 0; row < layout.sum_rows(); row += kTileRows) {
    if (row / kTileRows % 3 == 0) upcoming.fetch_one();  // spread out, so that none waits
    sum_tile<Vectors>(panel.sums + row * kPanel, keys + row, stride, scores, count, shrink);
  }
}

}  // namespace

Index Attention::scratch_floats() const { return kKeyBlock * key_stride(); }

void Attention::run(float* results, const float* queries, Index heads, Index sequence, Range keys,
                    float* block) const {
  const FlushDenormals flush;
  const Index stride = key_stride(), panels = ceil_div(heads, kPanel);
  const auto panel_at = [&](Index p) {
    float *sums = results + p * result_floats(), *best = sums + sum_rows() * kPanel;
    return Panel{queries + p * query_floats(), sums, best, best + kPanel};
  };

  fill_zero(results, panels * result_floats());
  for (Index p = 0; p < panels; ++p) {
    for (int lane = 0; lane < kPanel; ++lane) panel_at(p).best[lane] = -kInfinity;
  }

  for (Index start = keys.start; start < keys.end(); start += kKeyBlock) {
    const Index count = min(kKeyBlock, keys.end() - start);
    // Tiles overhang the last key and the last column. What they make of those goes unused.
    for (Index k = 0; k < round_up(count, kTileRows); ++k) {
      const Byte* row = cached_row(args, sequence, start + min(k, count - 1));
      if (args.pages.dtype == Dtype::kFp8) {
        read_fp8_row(block + k * stride, row, width);
      } else {
        read_row(block + k * stride, row, args.pages.dtype, width);
      }
      if (width < sum_rows()) fill_zero(block + k * stride + width, stride - width);
    }
    Upcoming upcoming;
    upcoming.count = min(kKeyBlock, keys.end() - start - count);
    upcoming.row_bytes = width * args.pages.stride[2];
    for (Index k = 0; k < upcoming.count; ++k) {
      upcoming.rows[k] = cached_row(args, sequence, start + count + k);
    }
    for (Index p = 0; p < panels; ++p) {
      const auto attend = heads - p * kPanel > kLanes ? attend_block<2> : attend_block<1>;
      attend(*this, panel_at(p), block, count, upcoming);
    }
  }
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
