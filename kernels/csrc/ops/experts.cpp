// Runs the routed experts. Tokens are sorted by expert, so each expert's weights are read once for
// all of its tokens. A token's experts are summed in order of id, on any number of threads.
#include "ops/ops.h"
#include "ops/product.h"
#include "scratch.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

// Experts run together in waves of up to this many choices. That bounds the scratch memory, and
// lets all the experts of a decode step share four barriers.
constexpr Index kWaveChoices = 2 * kMaxTokens;

enum Role { kGate, kUp, kDown };

// The (token, weight) pairs of expert e are those from starts[e] to starts[e + 1].
struct Choices {
  Scratch<Index> starts;
  Scratch<std::int32_t> tokens;
  Scratch<float> weights;

  Choices(const Tensor& ids, const Tensor& all_weights, Index experts)
      : starts(experts + 2),
        tokens(ids.shape[0] * ids.shape[1]),
        weights(ids.shape[0] * ids.shape[1]) {
    const auto for_each_choice = [&](auto body) {
      for (Index token = 0; token < ids.shape[0]; ++token) {
        for (Index j = 0; j < ids.shape[1]; ++j) {
          const Index id = ids.int32(token, j);
          if (0 <= id && id < experts) body(id, token, j);
        }
      }
    };
    // A counting sort. starts[e + 1] is e's cursor, and so ends up where e + 1 starts.
    for (Index e = 0; e < experts + 2; ++e) starts[e] = 0;
    for_each_choice([&](Index id, Index, Index) { ++starts[id + 2]; });
    for (Index e = 2; e < experts + 2; ++e) starts[e] += starts[e - 1];
    for_each_choice([&](Index id, Index token, Index j) {
      const Index place = starts[id + 1]++;
      tokens[place] = token;
      weights[place] = *all_weights.at<float>(token, j);
    });
  }
};

// Up to kMaxTokens choices of one expert.
struct Batch {
  Index expert;
  Range choices;
  PackedTokens packed;  // first its inputs, then its hidden values
};

struct Worker {
  Product gate, product;
  ProductScratch scratch;
};

class Waves {
 public:
  Waves(const ExpertsArgs& args, const Choices& choices, int threads)
      : args_(args),
        choices_(choices),
        threads_(threads),
        width_(args.x.shape[1]),
        capacity_(min(kWaveChoices, args.ids.shape[0] * args.ids.shape[1])),
        batches_(capacity_),
        // Padding to whole bands or panels at most quadruples a batch.
        packed_(4 * capacity_ * PackedTokens::most_words(max(width_, args.inner))),
        hidden_(capacity_ * args.inner),
        workers_(threads) {
    static_assert(kPanel <= 4 * (2 * kMaxBand + 1) && kBufferedBand <= 4);
  }

  void add(Index expert, Range choices) {
    if (count_ > 0 && choices.end() - batches_[0].choices.start > capacity_) flush();
    batches_[count_++] = {expert, choices, {}};
  }

  void flush() {
    if (count_ == 0) return;
    pack(width_, kGate, [&](const Batch& batch) {
      const Tensor& x = args_.x;
      return TokenRows{x.data, x.stride[0], x.dtype, choices_.tokens + batch.choices.start};
    });
    project_up();
    pack(args_.inner, kDown, [&](const Batch& batch) {
      return TokenRows{hidden_of(batch), args_.inner * Index(sizeof(float)), Dtype::kFloat32};
    });
    project_down();
    count_ = 0;
  }

 private:
  const Matrix& matrix(const Batch& batch, Role role) const {
    return *args_.addresses.at<Matrix>(batch.expert, role);
  }

  float* hidden_of(const Batch& batch) const {
    return hidden_ + (batch.choices.start - batches_[0].choices.start) * args_.inner;
  }

  template <class Source>
  void pack(Index columns, Role role, Source source) {
    float* free = packed_;
    Index panels = 0;
    for (Index b = 0; b < count_; ++b) {
      PackedTokens& packed = batches_[b].packed;
      packed = PackedTokens::plan(free, batches_[b].choices.size, columns, args_.x.dtype,
                                  matrix(batches_[b], role).encoding, args_.invariant);
      free += packed.size();
      panels = max(panels, packed.panels());
    }
    parallel_for(count_ * panels, threads_, [&](Index task, int) {
      const Batch& batch = batches_[task / panels];
      if (task % panels < batch.packed.panels()) batch.packed.fill(task % panels, source(batch));
    });
  }

  void project_up() {
    const Partition blocks = row_blocks(args_.inner, threads_);
    parallel_for(count_ * blocks.size(), threads_, [&](Index task, int thread) {
      const Batch& batch = batches_[task / blocks.size()];
      const Range rows = blocks[task % blocks.size()];
      Worker& worker = workers_[thread];
      multiply(worker.gate, batch.packed, matrix(batch, kGate), rows, worker.scratch);
      multiply(worker.product, batch.packed, matrix(batch, kUp), rows, worker.scratch);
      for (Index t = 0; t < batch.choices.size; ++t) {
        const float *gate = worker.gate.of[t], *up = worker.product.of[t];
        float* hidden = hidden_of(batch) + t * args_.inner + rows.start;
        for_each_vector(rows.size, [&](Index i, Index n) K3_INLINE_LAMBDA {
          store(hidden + i, gated(load(gate + i, n), load(up + i, n), args_.caps), n);
        });
      }
    });
  }

  // A task owns some columns of the totals for all experts, so no two threads add to one place.
  void project_down() {
    const Partition blocks = row_blocks(width_, threads_);
    parallel_for(blocks.size(), threads_, [&](Index block, int thread) {
      const Range rows = blocks[block];
      Worker& worker = workers_[thread];
      for (Index b = 0; b < count_; ++b) {
        const Batch& batch = batches_[b];
        multiply(worker.product, batch.packed, matrix(batch, kDown), rows, worker.scratch);
        for (Index t = 0; t < batch.choices.size; ++t) {
          const Index choice = batch.choices.start + t;
          const Vec weight = splat(choices_.weights[choice]);
          float* total = args_.totals.at<float>(choices_.tokens[choice], rows.start);
          for_each_vector(rows.size, [&](Index i, Index n) {
            store(total + i, fma(weight, load(worker.product.of[t] + i, n), load(total + i, n)), n);
          });
        }
      }
    });
  }

  const ExpertsArgs& args_;
  const Choices& choices_;
  const int threads_;
  const Index width_, capacity_;
  const Scratch<Batch> batches_;
  const Scratch<float> packed_, hidden_;
  const Scratch<Worker> workers_;
  Index count_ = 0;
};

}  // namespace

void experts(const ExpertsArgs& args, int threads) {
  const Index width = args.x.shape[1], count = args.addresses.shape[0];
  const Choices choices(args.ids, args.weights, count);
  threads = threads_for(choices.starts[count] * width * args.inner / kLanes, threads);
  Waves waves(args, choices, threads);
  if (args.pager) paging::begin(args.pager, args.ids);
  for (Index expert = 0; expert < count; ++expert) {
    const Index start = choices.starts[expert];
    const Partition batches = token_blocks(choices.starts[expert + 1] - start);
    if (args.pager && batches.size() > 0 && !paging::may_join(args.pager, expert)) {
      waves.flush();  // while the drives work on the next ones
      paging::wait_for(args.pager, expert);
    }
    for (Index b = 0; b < batches.size(); ++b) {
      waves.add(expert, {start + batches[b].start, batches[b].size});
    }
  }
  waves.flush();
  if (args.pager) paging::finish(args.pager);
}

}  // namespace k3::K3_ISA
