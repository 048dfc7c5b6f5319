#include "ops/mla_attend.h"

#include "simd/denormals.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

constexpr int kSteps = 8;  // unrolled by hand, as GCC spills the tile when it unrolls
constexpr Index kKeyBlock = 48;

// The running state of kPanel heads. Each array is [row][kPanel heads].
struct Panel {
  float *queries, *sums, *best, *total;
};

struct Layout {
  Index rank, width;

  Index sum_rows() const { return round_up(rank, kTileRows); }
  // An odd count of cache lines, so that a column of keys falls in every cache set.
  Index key_stride() const { return round_up(max(width, sum_rows()), 32) + 16; }
  Index panel_floats() const { return (width + sum_rows() + 2) * kPanel; }

  Panel panel(float* start) const {
    float* best = start + (width + sum_rows()) * kPanel;
    return {start, start + width * kPanel, best, best + kPanel};
  }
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
void attend_block(const Layout& layout, const Panel& panel, const float* keys, Index count,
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

Index Attention::scratch_floats() const {
  const Layout layout = {rank, width};
  return kKeyBlock * layout.key_stride() + kMaxHeads / kPanel * layout.panel_floats();
}

void Attention::run(float* results, const float* queries, Index query_stride, Index heads,
                    Index sequence, Range keys, float* scratch) const {
  const FlushDenormals flush;
  const Layout layout = {rank, width};
  const Index stride = layout.key_stride();
  float *block = scratch, *panels = scratch + kKeyBlock * stride;
  const auto panel_of = [&](Index head) {
    return layout.panel(panels + head / kPanel * layout.panel_floats());
  };

  fill_zero(panels, ceil_div(heads, kPanel) * layout.panel_floats());
  for (Index head = 0; head < heads; ++head) {
    const Panel panel = panel_of(head);
    const Index lane = head % kPanel;
    const float* query = queries + head * query_stride;
    for (Index i = 0; i < width; ++i) panel.queries[i * kPanel + lane] = query[i];
    panel.best[lane] = -kInfinity;
  }

  for (Index start = keys.start; start < keys.end(); start += kKeyBlock) {
    const Index count = min(kKeyBlock, keys.end() - start);
    // Tiles overhang the last key and the last column. What they make of those goes unused.
    for (Index k = 0; k < round_up(count, kTileRows); ++k) {
      const Byte* row = cached_row(args, sequence, start + min(k, count - 1));
      read_row(block + k * stride, row, args.pages.dtype, width);
      if (width < layout.sum_rows()) fill_zero(block + k * stride + width, stride - width);
    }
    Upcoming upcoming;
    upcoming.count = min(kKeyBlock, keys.end() - start - count);
    upcoming.row_bytes = width * args.pages.stride[2];
    for (Index k = 0; k < upcoming.count; ++k) {
      upcoming.rows[k] = cached_row(args, sequence, start + count + k);
    }
    for (Index head = 0; head < heads; head += kPanel) {
      const auto attend = heads - head > kLanes ? attend_block<2> : attend_block<1>;
      attend(layout, panel_of(head), block, count, upcoming);
    }
  }

  for (Index head = 0; head < heads; ++head) {
    const Panel panel = panel_of(head);
    const Index lane = head % kPanel;
    float* result = results + head * result_floats();
    for (Index i = 0; i < rank; ++i) result[i] = panel.sums[i * kPanel + lane];
    result[rank] = panel.best[lane];
    result[rank + 1] = panel.total[lane];
  }
}

}  // namespace k3::K3_ISA
