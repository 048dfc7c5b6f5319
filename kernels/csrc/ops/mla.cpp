// Computes MLA over a paged cache. kv_b is folded into the query and the output, so no head's key
// is ever built. Tokens go a chunk at a time, so scratch memory does not grow with the batch or the
// context.
//
// Keys are cut into segments at fixed positions, whose results are merged in order. So a token has
// the same bits in any batch, in prefill or decode, and however many threads share its segments.
#include "ops/mla_attend.h"
#include "ops/ops.h"
#include "ops/product.h"
#include "scratch.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

constexpr Index kChunkTokens = 96;
// A task's panels share the widening of the keys. Their queries, sums and keys must fit in L2.
constexpr Index kMaxPanels = 3;
// With fewer tasks than this for each thread, a task takes one panel.
constexpr Index kTasksPerThread = 4;
constexpr Index kPrefetchBytes = 4096;

struct Worker {
  Product product;
  ProductScratch scratch;
};

// A panel is [depth][kPanel]. The extra row keeps panels out of each other's cache sets.
constexpr Index panel_floats(Index depth) { return (depth + 1) * kPanel; }

// out [Rows][columns] = queries [Rows][depth] · the panels, side by side.
template <int Rows>
void fold_rows(float* out, Index out_stride, const float* queries, const float* panels, Index depth,
               Index columns) {
  for (Index column = 0; column < columns; column += kPanel, panels += panel_floats(depth)) {
    Tile<Rows, 2> tile;
    for (Index i = 0; i < depth; ++i) {
      tile.add_outer(queries + i, depth, panels + i * kPanel);
    }
    tile.store_to(out + column, out_stride);
  }
}

class Chunk {
 public:
  Chunk(const MlaArgs& args, const Token* tokens, Index count, int threads)
      : args_(args),
        tokens_(tokens),
        count_(count),
        threads_(threads),
        heads_(args.query.shape[1]),
        rank_(args.kv_b.shape[2]),
        rope_(args.latent.shape[1] - rank_),
        nope_(args.query.shape[2] - rope_),
        value_(args.kv_b.shape[1] - nope_),
        attention_{args, rank_, rank_ + rope_},
        query_stride_(attention_.query_floats() / kPanel),
        panels_(ceil_div(heads_, kPanel)),
        queries_(count * panels_ * attention_.query_floats()) {}

  void fold() const {
    const Index map_floats = ceil_div(rank_, kPanel) * panel_floats(nope_);
    const Index floats = round_up(map_floats + count_ * nope_, kCacheLine);
    const Scratch<float> scratch(threads_ * floats);
    const float scale = inverse_sqrt(nope_ + rope_);

    parallel_for(heads_, threads_, [&](Index head, int thread) {
      float *panels = scratch + thread * floats, *plain = panels + map_floats;
      widen_key_map(panels, head);
      for (Index t = 0; t < count_; ++t) {
        read_row(plain + t * nope_, args_.query.at(tokens_[t].row, head), args_.query.dtype, nope_);
      }
      const Index stride = panels_ * attention_.query_floats();
      for (Index t = 0; t < count_;) {
        const bool whole = t + kTileRows <= count_;
        (whole ? fold_rows<kTileRows> : fold_rows<1>)(query(t, head), stride, plain + t * nope_,
                                                      panels, nope_, rank_);
        t += whole ? kTileRows : 1;
      }
      for (Index t = 0; t < count_; ++t) {
        float* folded = query(t, head);
        const Byte* rope = args_.query.at(tokens_[t].row, head, nope_);
        read_row(folded + rank_, rope, args_.query.dtype, rope_);
        for (Index i = 0; i < rank_ + rope_; ++i) folded[i] *= scale;
      }
    });
  }

  // Replaces each folded query with its weighted mean of the keys.
  void attend() const {
    const Index floats = attention_.result_floats();
    const Index stride =
        attention_.scratch_floats() + max(kMaxPanels * floats, attention_.query_floats());
    const Scratch<float> scratch(threads_ * stride), results(count_ * panels_ * floats);
    parallel_for(count_ * panels_, threads_, [&](Index task, int thread) {
      turn_into_panel(task / panels_, task % panels_, scratch + thread * stride);
    });

    Index segments = 0, all_segments = 0;
    for (Index t = 0; t < count_; ++t) {
      segments = max(segments, segments_of(t));
      all_segments += segments_of(t);
    }
    if (const Index strips = count_strips(attention_, all_segments * panels_, threads_);
        strips > 1) {
      return attend_in_strips(attention_, tokens_, count_, queries_, strips, threads_);
    }

    const bool plenty = all_segments >= kTasksPerThread * threads_;
    const Partition groups(panels_, 1, plenty ? kMaxPanels : 1);
    const Index chains = count_ * groups.size();
    const Scratch<Turns> merges(chains);
    for (Index chain = 0; chain < chains; ++chain) merges[chain] = {};

    parallel_for(segments * chains, threads_, [&](Index task, int thread) {
      const Index segment = task / chains, chain = task % chains, t = chain / groups.size();
      if (segment >= segments_of(t)) return;
      const Range panels = groups[chain % groups.size()];
      const Index first_head = panels.start * kPanel;
      float *block = scratch + thread * stride, *own = block + attention_.scratch_floats();
      float* kept = results + (t * panels_ + panels.start) * floats;
      attention_.run(segment ? own : kept, query(t, first_head),
                     min(panels.size * kPanel, heads_ - first_head), tokens_[t].sequence,
                     tokens_[t].segment(segment), block);
      merges[chain].take(segment, [&] {
        for (Index p = 0; p < panels.size; ++p) {
          if (segment) attention_.merge(kept + p * floats, own + p * floats);
          if (segment + 1 < segments_of(t)) continue;
          attention_.finish(query(t, first_head + p * kPanel), query_stride_, kept + p * floats,
                            heads_in(panels.start + p));
        }
      });
    });
  }

  void unfold() const {
    const Index floats = PackedTokens::capacity(count_, rank_);
    const Scratch<float> storage(threads_ * floats);
    const Scratch<Worker> workers(threads_);
    const Partition blocks = row_blocks(value_, 1);
    const Index stride = panels_ * attention_.query_floats() * sizeof(float);

    parallel_for(heads_, threads_, [&](Index head, int thread) {
      const auto packed = PackedTokens::plan(storage + thread * floats, count_, rank_,
                                             Dtype::kFloat32, encoding_of(args_.kv_b.dtype), true);
      for (Index panel = 0; panel < packed.panels(); ++panel) {
        packed.fill(panel, {query(0, head), stride, Dtype::kFloat32});
      }
      Worker& worker = workers[thread];
      const Matrix value_map = {args_.kv_b.at(head, nope_), args_.kv_b.stride[1]};
      for (Index block = 0; block < blocks.size(); ++block) {
        const Range rows = blocks[block];
        multiply(worker.product, packed, value_map, rows, worker.scratch);
        for (Index t = 0; t < count_; ++t) {
          write(tokens_[t].row, head * value_ + rows.start, worker.product.of[t], rows.size);
        }
      }
    });
  }

 private:
  Index segments_of(Index t) const { return tokens_[t].segments(); }
  Index heads_in(Index panel) const { return min(kPanel, heads_ - panel * kPanel); }

  float* query(Index t, Index head) const {
    return queries_ + (t * panels_ * kPanel + head) * query_stride_;
  }

  void turn_into_panel(Index t, Index panel, float* rows) const {
    float* queries = query(t, panel * kPanel);
    const Index heads = heads_in(panel);
    __builtin_memcpy(rows, queries, heads * query_stride_ * sizeof(float));
    if (heads < kPanel) fill_zero(queries, attention_.query_floats());
    for (Index i = 0; i < attention_.width; ++i) {
      for (Index head = 0; head < heads; ++head) {
        queries[i * kPanel + head] = rows[head * query_stride_ + i];
      }
    }
  }

  void widen_key_map(float* panels, Index head) const {
    const Index stride = panel_floats(nope_), rank = rank_;
    if (rank % kPanel) fill_zero(panels + rank / kPanel * stride, stride);
    with_type(args_.kv_b.dtype, [&](auto type) {
      for (Index row = 0; row < nope_; ++row) {
        const auto* weights = args_.kv_b.at<decltype(type)>(head, row);
        for_each_vector(rank, [&](Index i, Index n) {
          prefetch(weights + i, kPrefetchBytes);
          store(panels + i / kPanel * stride + row * kPanel + i % kPanel, load(weights + i, n));
        });
      }
    });
  }

  void write(Index row, Index column, const float* values, Index size) const {
    const Tensor &out = args_.out, &gate = args_.gate;
    if (!gate.data) return write_row(out.at(row, column), out.dtype, values, size);
    write_gated_row(out.at(row, column), gate.at(row, column), out.dtype, values, size);
  }

  const MlaArgs& args_;
  const Token* const tokens_;
  const Index count_;
  const int threads_;
  const Index heads_, rank_, rope_, nope_, value_;
  const Attention attention_;
  const Index query_stride_, panels_;
  const Scratch<float> queries_;  // [token][head][query_stride_], but in panels while attending
};

}  // namespace

void mla(const MlaArgs& args, int threads) {
  const Scratch<Token> tokens(args.query.shape[0]);
  const Dtype dtype = args.pages.dtype;
  const Index item = dtype == Dtype::kFloat32 ? 4 : dtype == Dtype::kBfloat16 ? 2 : 1;
  const Index row_bytes = args.latent.shape[1] * item;
  Index count = 0, keys = 0;
  for (Index sequence = 0; sequence < args.sequences.size(); ++sequence) {
    const Span span = args.sequences[sequence];
    for (Index i = 0; i < span.count; ++i) {
      Byte* cached = cached_row(args, sequence, span.past + i);
      __builtin_memcpy(cached, args.latent.at(span.start + i), row_bytes);
      tokens[count++] = {span.start + i, sequence, span.past + i + 1};
      keys += span.past + i + 1;
    }
  }
  const Tensor& kv_b = args.kv_b;
  threads =
      threads_for(kv_b.shape[0] * kv_b.shape[2] * (count * kv_b.shape[1] + keys) / kLanes, threads);

  const Partition chunks(count, kPanel, kChunkTokens);
  for (Index c = 0; c < chunks.size(); ++c) {
    const Chunk chunk(args, tokens + chunks[c].start, chunks[c].size, threads);
    chunk.fold();
    chunk.attend();
    chunk.unfold();
  }
}

}  // namespace k3::K3_ISA
