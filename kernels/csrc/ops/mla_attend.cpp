#include "ops/mla_attend.h"

#include "simd/denormals.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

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

// Turns scores into weights, and rescales what has been summed so far to the new maximum.
template <int Vectors>
void weigh(const Panel& panel, float* scores, Index count, Index sum_rows) {
  for (int lane = 0; lane < Vectors * kLanes; lane += kLanes) {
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
    for (Index row = 0; row < sum_rows; ++row) {
      float* sums = panel.sums + row * kPanel + lane;
      store(sums, load(sums) * shrink);
    }
  }
}

template <int Vectors>
void attend_block(const Layout& layout, const Panel& panel, const float* keys, Index count) {
  const Index stride = layout.key_stride(), width = layout.width, sum_rows = layout.sum_rows();
  alignas(kCacheLine) float scores[kKeyBlock * kPanel];

  for (Index key = 0; key < count; key += kTileRows) {
    Tile<kTileRows, Vectors> tile;
    for (Index i = 0; i < width; ++i) {
      tile.add_outer(keys + key * stride + i, stride, panel.queries + i * kPanel);
    }
    tile.store_to(scores + key * kPanel, kPanel);
  }

  weigh<Vectors>(panel, scores, count, sum_rows);

  for (Index row = 0; row < sum_rows; row += kTileRows) {
    Tile<kTileRows, Vectors> tile;
    for (Index key = 0; key < count; ++key) {
      tile.add_outer(keys + key * stride + row, 1, scores + key * kPanel);
    }
    tile.add_to(panel.sums + row * kPanel, kPanel);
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
    for (Index head = 0; head < heads; head += kPanel) {
      const auto attend = heads - head > kLanes ? attend_block<2> : attend_block<1>;
      attend(layout, panel_of(head), block, count);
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
