// Multiplies one input by one weight, or by several whose rows are dealt out as if they were one's.
#include "ops/ops.h"
#include "ops/product.h"
#include "scratch.h"

namespace k3::K3_ISA {
namespace {

struct Worker {
  Product product;
  ProductScratch scratch;
};

// Weights of one encoding share their packed tokens.
class Packings {
 public:
  Packings(const Projection* projections, Index count) {
    for (Index p = 0; p < count; ++p) {
      const Encoding encoding = projections[p].weight.encoding;
      Index& index = index_of_[p] = 0;
      while (index < size_ && packed_[index].encoding != encoding) ++index;
      if (index == size_) packed_[size_++].encoding = encoding;
    }
  }

  Index size() const { return size_; }
  const PackedTokens& of(Index projection) const { return packed_[index_of_[projection]]; }

  void fill(float* storage, const Tensor& x, Range batch, bool invariant, int threads) {
    Index panels = 0;
    for (Index i = 0; i < size_; ++i) {
      PackedTokens& packed = packed_[i];
      packed =
          PackedTokens::plan(storage, batch.size, x.shape[1], x.dtype, packed.encoding, invariant);
      storage += PackedTokens::capacity(batch.size, x.shape[1]);
      panels = max(panels, packed.panels());
    }
    parallel_for(size_ * panels, threads, [&](Index task, int) {
      const PackedTokens& packed = packed_[task % size_];
      const TokenRows rows = {x.at(batch.start), x.stride[0], x.dtype};
      if (task / size_ < packed.panels()) packed.fill(task / size_, rows);
    });
  }

 private:
  PackedTokens packed_[kMostProjections];
  Index index_of_[kMostProjections], size_ = 0;
};

void project(const Tensor& x, const Projection* projections, Index count, bool invariant,
             int threads) {
  const Index tokens = x.shape[0], columns = x.shape[1];
  Index starts[kMostProjections + 1] = {};  // of each weight's rows, among them all
  for (Index p = 0; p < count; ++p) starts[p + 1] = starts[p] + projections[p].out.shape[1];
  threads = threads_for(tokens * columns * starts[count] / kLanes, threads);

  Packings packings(projections, count);
  const Index capacity = PackedTokens::capacity(min(tokens, kMaxTokens), columns);
  const Scratch<float> storage(packings.size() * capacity);
  const Scratch<Worker> workers(threads);
  const Partition batches = token_blocks(tokens), blocks = row_blocks(starts[count], threads);

  for (Index b = 0; b < batches.size(); ++b) {
    const Range batch = batches[b];
    packings.fill(storage, x, batch, invariant, threads);
    parallel_for(blocks.size(), threads, [&](Index task, int thread) {
      Worker& worker = workers[thread];
      const Range block = blocks[task];
      for (Index p = 0; p < count; ++p) {
        const Index first = max(block.start, starts[p]);
        const Range rows = {first - starts[p], min(block.end(), starts[p + 1]) - first};
        if (rows.size <= 0) continue;
        const auto& [out, weight] = projections[p];
        multiply(worker.product, packings.of(p), weight, rows, worker.scratch);
        for (Index t = 0; t < batch.size; ++t) {
          const float* sums = worker.product.of[t];
          write_row(out.at(batch.start + t, rows.start), out.dtype, sums, rows.size);
        }
      }
    });
  }
}

}  // namespace

void linear(const LinearArgs& args, int threads) {
  const Projection only = {args.out, args.weight};
  project(args.x, &only, 1, args.invariant, threads);
}

void linears(const LinearsArgs& args, int threads) {
  project(args.x, args.projections, args.count, args.invariant, threads);
}

}  // namespace k3::K3_ISA
