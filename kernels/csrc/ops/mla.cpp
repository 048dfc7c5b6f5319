// Paged MLA, with kv_b folded into the query and the output so that no head's key is ever built.
// Tokens go through fold, attend and unfold a chunk at a time, so scratch memory does not grow with
// the batch or the context.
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
// When there are fewer tasks than this for each thread, several segments of a token run at once.
constexpr Index kTasksPerThread = 4;
constexpr Index kSegmentKeys = 768;
constexpr Index kPrefetchBytes = 4096;

struct Token {
  Index row, sequence, length;  // it sees `length` keys, its own included
};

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
        query_stride_(round_up(rank_ + rope_, kPanel)),
        attention_{args, rank_, rank_ + rope_},
        head_groups_(heads_, kPanel, kMaxHeads),
        splits_(count_splits()),
        queries_(count * heads_ * query_stride_),
        results_(count * splits_ * heads_ * attention_.result_floats()) {}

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
      const Index stride = heads_ * query_stride_;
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

  void attend() const {
    const Index floats = attention_.scratch_floats(), groups = head_groups_.size();
    const Index stride = round_up(floats + kMaxHeads * attention_.result_floats(), kCacheLine);
    const Scratch<float> scratch(threads_ * stride);
    Index segments = 0;
    for (Index t = 0; t < count_; ++t) segments = max(segments, segments_of(t));

    for (Index first = 0; first < segments; first += splits_) {
      parallel_for(count_ * splits_ * groups, threads_, [&](Index task, int thread) {
        const Index t = task / groups / splits_, split = task / groups % splits_;
        if (first + split >= segments_of(t)) return;
        const Range heads = head_groups_[task % groups];
        const Index start = (first + split) * kSegmentKeys;
        const Range keys = {start, min(kSegmentKeys, tokens_[t].length - start)};
        // Split 0 holds all earlier rounds. Its segment is the next in order, so it need not wait.
        const bool merges = first > 0 && split == 0;
        float *own = scratch + thread * stride, *kept = result(t, split, heads.start);
        attention_.run(merges ? own + floats : kept, query(t, heads.start), query_stride_,
                       heads.size, tokens_[t].sequence, keys, own);
        if (merges) merge(kept, own + floats, heads.size);
      });
      if (splits_ == 1 || first + 1 == segments) continue;
      parallel_rows(count_ * heads_, splits_ * rank_, threads_, [&](Index row, int) {
        const Index t = row / heads_, head = row % heads_;
        for (Index split = 1; split < min(splits_, segments_of(t) - first); ++split) {
          merge(result(t, 0, head), result(t, split, head), 1);
        }
      });
    }
  }

  void unfold() const {
    const Index floats = PackedTokens::capacity(count_, rank_);
    const Scratch<float> storage(threads_ * floats);
    const Scratch<Worker> workers(threads_);
    const Partition blocks = row_blocks(value_, 1);
    const Index stride = splits_ * heads_ * attention_.result_floats() * sizeof(float);

    parallel_for(heads_, threads_, [&](Index head, int thread) {
      for (Index t = 0; t < count_; ++t) take_mean(result(t, 0, head));
      const auto packed =
          PackedTokens::plan(storage + thread * floats, count_, rank_, args_.kv_b.dtype, true);
      for (Index panel = 0; panel < packed.panels(); ++panel) {
        packed.fill(panel, {result(0, 0, head), stride, Dtype::kFloat32});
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
  Index count_splits() const {
    return threads_ == 1 ? 1 : ceil_div(kTasksPerThread * threads_, count_ * head_groups_.size());
  }

  Index segments_of(Index t) const { return ceil_div(tokens_[t].length, kSegmentKeys); }

  float* query(Index t, Index head) const { return queries_ + (t * heads_ + head) * query_stride_; }

  float* result(Index t, Index split, Index head) const {
    return results_ + ((t * splits_ + split) * heads_ + head) * attention_.result_floats();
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

  // Adds the results of a later segment to those so far, as online softmax does.
  void merge(float* kept, const float* later, Index heads) const {
    const Index rank = rank_, floats = attention_.result_floats();
    for (Index head = 0; head < heads; ++head, kept += floats, later += floats) {
      const Vec best = max(splat(kept[rank]), splat(later[rank]));
      const Vec old_share = exp(kept[rank] - best), new_share = exp(later[rank] - best);
      const auto add = [&](Index i, Index n) K3_INLINE_LAMBDA {
        store(kept + i, fma(new_share, load(later + i, n), old_share * load(kept + i, n)), n);
      };
      for_each_vector(rank, add);
      kept[rank] = best[0];
      add(rank + 1, 1);
    }
  }

  void take_mean(float* sums) const {
    const float scale = 1 / sums[rank_ + 1];
    for_each_vector(rank_,
                    [&](Index i, Index n) { store(sums + i, load(sums + i, n) * scale, n); });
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
  const Index heads_, rank_, rope_, nope_, value_, query_stride_;
  const Attention attention_;
  const Partition head_groups_;
  const Index splits_;
  const Scratch<float> queries_;  // [token][head][query_stride_]
  const Scratch<float> results_;  // [token][split][head][result_floats()]
};

}  // namespace

void mla(const MlaArgs& args, int threads) {
  const Scratch<Token> tokens(args.query.shape[0]);
  const Index item = args.latent.dtype == Dtype::kFloat32 ? sizeof(float) : sizeof(Bf16);
  const Index row_bytes = args.latent.shape[1] * item;
  Index count = 0;
  for (Index sequence = 0; sequence < args.sequences.size(); ++sequence) {
    const Span span = args.sequences[sequence];
    for (Index i = 0; i < span.count; ++i) {
      Byte* cached = cached_row(args, sequence, span.past + i);
      __builtin_memcpy(cached, args.latent.at(span.start + i), row_bytes);
      tokens[count++] = {span.start + i, sequence, span.past + i + 1};
    }
  }

  const Partition chunks(count, kPanel, kChunkTokens);
  for (Index c = 0; c < chunks.size(); ++c) {
    const Chunk chunk(args, tokens + chunks[c].start, chunks[c].size, threads);
    chunk.fold();
    chunk.attend();
    chunk.unfold();
  }
}

}  // namespace k3::K3_ISA
