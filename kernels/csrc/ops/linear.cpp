#include "ops/ops.h"
#include "ops/product.h"
#include "scratch.h"

namespace k3::K3_ISA {
namespace {

struct Worker {
  Product product;
  ProductScratch scratch;
};

}  // namespace

void linear(const LinearArgs& args, int threads) {
  const Tensor &x = args.x, &out = args.out;
  const Index tokens = x.shape[0], columns = x.shape[1], outputs = out.shape[1];
  const Matrix& weight = args.weight;
  threads = threads_for(tokens * columns * outputs / kLanes, threads);

  const Scratch<float> storage(PackedTokens::capacity(min(tokens, kMaxTokens), columns));
  const Scratch<Worker> workers(threads);
  const Partition batches = token_blocks(tokens), blocks = row_blocks(outputs, threads);

  for (Index b = 0; b < batches.size(); ++b) {
    const Range batch = batches[b];
    const auto packed =
        PackedTokens::plan(storage, batch.size, columns, x.dtype, weight.encoding, args.invariant);
    parallel_for(packed.panels(), threads, [&](Index panel, int) {
      packed.fill(panel, {x.at(batch.start), x.stride[0], x.dtype});
    });
    parallel_for(blocks.size(), threads, [&](Index block, int thread) {
      Worker& worker = workers[thread];
      const Range rows = blocks[block];
      multiply(worker.product, packed, weight, rows, worker.scratch);
      for (Index t = 0; t < batch.size; ++t) {
        write_row(out.at(batch.start + t, rows.start), out.dtype, worker.product.of[t], rows.size);
      }
    });
  }
}

}  // namespace k3::K3_ISA
