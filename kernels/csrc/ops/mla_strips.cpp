// Attends on more threads than a short context has segments for. All keys are scored first. Then a
// task sums one *strip* of a segment's columns. Each sum is added in the order that a whole segment
// would take, so the bits are the same.
#include "ops/mla_attend.h"
#include "scratch.h"

namespace k3::K3_ISA {
namespace {

struct Segment {
  Index token, index;
  Range keys;
};

}  // namespace

Index count_strips(const Attention& attention, Index tasks, int threads) {
  const Index most = attention.sum_rows() / kTileRows;
  Index strips = 1;
  while (strips < most && 4 * tasks * strips < 3 * round_up(tasks * strips, threads)) ++strips;
  return strips;
}

void attend_in_strips(const Attention& attention, const Token* tokens, Index count, float* queries,
                      Index strip_count, int threads) {
  const Index heads = attention.args.query.shape[1], panels = ceil_div(heads, kPanel);
  const auto heads_in = [&](Index panel) { return min(kPanel, heads - panel * kPanel); };
  const auto queries_of = [&](Index token, Index panel) {
    return queries + (token * panels + panel) * attention.query_floats();
  };

  Index segment_count = 0, longest = 0;
  for (Index t = 0; t < count; ++t) segment_count += tokens[t].segments();
  const Scratch<Segment> segments(segment_count);
  for (Index t = 0, s = 0; t < count; ++t) {
    for (Index i = 0; i < tokens[t].segments(); ++i) segments[s++] = {t, i, tokens[t].segment(i)};
    longest = max(longest, tokens[t].segment(0).size);
  }

  // Both rounds of tasks are numbered [segment][panel][part], and `scores` [segment][panel].
  const Index units = segment_count * panels, stride = attention.scratch_floats();
  const Scratch<float> scores(units * kSegmentKeys * kPanel), blocks(threads * stride);
  const Partition runs(longest, kTileRows, kSegmentKeys, strip_count);
  parallel_for(units * runs.size(), threads, [&](Index task, int thread) {
    const Index unit = task / runs.size(), panel = unit % panels;
    const Segment& segment = segments[unit / panels];
    const Range run = runs[task % runs.size()];
    const Range keys = {segment.keys.start + run.start,
                        min(run.size, segment.keys.size - run.start)};
    attention.score(scores + (unit * kSegmentKeys + run.start) * kPanel,
                    queries_of(segment.token, panel), heads_in(panel),
                    tokens[segment.token].sequence, keys, blocks + thread * stride);
  });

  const Partition strips(attention.rank, kTileRows, attention.sum_rows(), strip_count);
  const Index widest = ceil_div(attention.sum_rows() / kTileRows, strips.size()) * kTileRows;
  const Index floats = attention.strip({0, widest}).result_floats();
  const Index chains = count * panels * strips.size();
  const Scratch<float> results(chains * floats), partials(threads * floats);
  const Scratch<Turns> merges(chains);
  for (Index chain = 0; chain < chains; ++chain) merges[chain] = {};

  parallel_for(units * strips.size(), threads, [&](Index task, int thread) {
    const Index unit = task / strips.size(), panel = unit % panels, part = task % strips.size();
    const Segment& segment = segments[unit / panels];
    const Token& token = tokens[segment.token];
    const Index chain = (segment.token * panels + panel) * strips.size() + part;
    const Attention strip = attention.strip(strips[part]);
    float *kept = results + chain * floats, *own = partials + thread * floats;
    strip.sum(segment.index ? own : kept, scores + unit * kSegmentKeys * kPanel, heads_in(panel),
              token.sequence, segment.keys, blocks + thread * stride);
    merges[chain].take(segment.index, [&] {
      if (segment.index) strip.merge(kept, own);
      if (segment.index + 1 < token.segments()) return;
      strip.finish(queries_of(segment.token, panel) + strip.first_column,
                   attention.query_floats() / kPanel, kept, heads_in(panel));
    });
  });
}

}  // namespace k3::K3_ISA
