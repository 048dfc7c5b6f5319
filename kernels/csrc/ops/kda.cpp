// Computes Kimi Delta Attention. A task takes one head of one sequence from input to output.
//
// Prefill and decode run the same recurrence, so the result does not depend on how a prompt is
// chunked. A state's rows are independent, so a few at a time stay in L1 for a whole chunk.
#include "ops/ops.h"
#include "ops/parallel.h"
#include "scratch.h"
#include "simd/denormals.h"
#include "simd/math.h"

namespace k3::K3_ISA {
namespace {

constexpr Index kChunk = 16;
constexpr Index kBandRows = 32;
constexpr int kTileRows = 4;
constexpr Index kPrefetchBytes = 4096;

// One token, ready for the recurrence. With d the decay, the update is
//   error = beta · (v - S (d ⊙ k))     out = S (d ⊙ q) + error · (k · q)     S = S d + error kᵀ
// so one pass over the old state gives both of its products.
struct Step {
  float *q, *k, *v;  // q becomes d ⊙ q
  float *decay, *decayed_k, *out;
  float beta, overlap;
};

// Cold says that the state is still in memory, not in cache.
template <int Rows, bool Cold>
K3_INLINE void advance_rows(float* state, Index row, Index key_size, const Step& step) {
  const float *q = step.q, *k = step.k, *decay = step.decay, *decayed_k = step.decayed_k;
  state += row * key_size;
  Vec recalled[kTileRows] = {}, read[kTileRows] = {};
  for_each_vector(key_size, [&](Index i, Index n) K3_INLINE_LAMBDA {
    const Vec key = load(decayed_k + i, n), query = load(q + i, n);
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      if (Cold) prefetch(state + r * key_size + i, kPrefetchBytes);
      const Vec old = load(state + r * key_size + i, n);
      add_product(recalled[r], old, key);
      add_product(read[r], old, query);
    }
  });

  Quad values = {};
  __builtin_memcpy(&values, step.v + row, Rows * sizeof(float));
  const Quad errors = step.beta * (values - sum_four(recalled));
  const Quad outputs = sum_four(read) + errors * step.overlap;
  __builtin_memcpy(step.out + row, &outputs, Rows * sizeof(float));

  for_each_vector(key_size, [&](Index i, Index n) K3_INLINE_LAMBDA {
    const Vec key = load(k + i, n), kept = load(decay + i, n);
    K3_UNROLL for (int r = 0; r < Rows; ++r) {
      float* cell = state + r * key_size + i;
      store(cell, fma(splat(errors[r]), key, load(cell, n) * kept), n);
    }
  });
}

template <bool Cold>
void advance_band(float* state, Range rows, Index key_size, const Step& step) {
  Index row = rows.start;
  for (; row + kTileRows <= rows.end(); row += kTileRows) {
    advance_rows<kTileRows, Cold>(state, row, key_size, step);
  }
  for (; row < rows.end(); ++row) advance_rows<1, Cold>(state, row, key_size, step);
}

struct Sizes {
  Index heads, value, key, taps;

  explicit Sizes(const KdaArgs& args)
      : heads(args.state.shape[1]),
        value(args.state.shape[2]),
        key(args.state.shape[3]),
        taps(args.conv.shape[0]) {}

  Index channels() const { return 2 * key + value; }
  Index window_floats() const { return round_up((taps - 1 + kChunk) * channels(), kCacheLine); }
  // The extra line keeps the steps out of each other's cache sets.
  Index step_floats() const { return round_up(4 * key + 2 * value, 16) + 16; }
  Index state_floats() const { return round_up(value * key, 16); }
  Index scratch_floats() const { return window_floats() + kChunk * step_floats() + state_floats(); }
};

template <class T>
class Head {
 public:
  Head(const KdaArgs& args, Index head, float* scratch)
      : args_(args),
        size_(args),
        head_(head),
        rate_(exp(splat(load_one(args.a_log.at<float>(head))))[0]),
        window_(scratch),
        parts_{{args.q, size_.key, 0, head * size_.key},
               {args.k, size_.key, size_.key, (size_.heads + head) * size_.key},
               {args.v, size_.value, 2 * size_.key,
                2 * size_.heads * size_.key + head * size_.value}} {
    for (Index t = 0; t < kChunk; ++t) {
      float* q = scratch + size_.window_floats() + t * size_.step_floats();
      float* decay = q + size_.channels();
      steps_[t] = {
          q, q + size_.key, q + 2 * size_.key, decay, decay + size_.key, decay + 2 * size_.key, 0,
          0};
    }
  }

  void run(Span span, Index slot, Index snapshot_after, Index snapshot_slot, bool tentative) {
    // A bf16 or tentative state is advanced at the end of the scratch space.
    const bool in_place = args_.state.dtype == Dtype::kFloat32 && !tentative;
    float* state = in_place ? args_.state.at<float>(slot, head_)
                            : window_ + size_.scratch_floats() - size_.state_floats();
    prefetch_weights();
    if (span.past == 0) {
      fill_zero(state, size_.value * size_.key);
      fill_zero(window_, (size_.taps - 1) * size_.channels());
    } else {
      for_each_history_cell(slot, [](T* stored, float* held) { *held = load_one(stored); });
      if (!in_place) {
        read_row(state, args_.state.at(slot, head_), args_.state.dtype, size_.value * size_.key);
      }
    }

    for (Index done = 0; done < span.count;) {
      const Index stop = done < snapshot_after ? snapshot_after : span.count;
      const Range tokens = {span.start + done, min(kChunk, stop - done)};
      prepare(tokens);
      for (Index t = done + tokens.size; t < min(done + tokens.size + kChunk, span.count); ++t) {
        prefetch_inputs(span.start + t);
      }
      advance(state, tokens.size);
      finish(tokens);
      done += tokens.size;
      if (done == snapshot_after) {
        save_history(snapshot_slot);
        save_state(snapshot_slot, state);
      }
    }
    if (tentative) return;
    save_history(slot);
    if (!in_place) save_state(slot, state);
  }

 private:
  // This head's share of q, k or v, and where it starts among the head's and the layer's channels.
  struct Part {
    const Tensor& input;
    Index size, local, global;
  };

  float* window_row(Index row) const { return window_ + row * size_.channels(); }

  template <class Body>
  void for_each_history_cell(Index slot, Body body) const {
    const Index stride = args_.history.stride[2];
    for (Index row = 0; row < size_.taps - 1; ++row) {
      for (const Part& part : parts_) {
        Byte* stored = args_.history.at(slot, row, part.global);
        float* held = window_row(row) + part.local;
        for (Index i = 0; i < part.size; ++i) {
          body(reinterpret_cast<T*>(stored + i * stride), held + i);
        }
      }
    }
  }

  // The window holds widened copies of T, so their upper bytes are the original.
  void save_history(Index slot) const {
    for_each_history_cell(slot, [](T* stored, float* held) {
      __builtin_memcpy(stored, reinterpret_cast<Byte*>(held + 1) - sizeof(T), sizeof(T));
    });
  }

  void save_state(Index slot, const float* state) const {
    write_row(args_.state.at(slot, head_), args_.state.dtype, state, size_.value * size_.key);
  }

  // A head's data lies in many short runs, which the CPU would otherwise wait for one by one.
  void prefetch_inputs(Index token) const {
    for (const Part& part : parts_) {
      prefetch_bytes(part.input.at(token, head_ * part.size), part.size * sizeof(T));
    }
    prefetch_bytes(args_.decay.at(token, head_ * size_.key), size_.key * sizeof(T));
    prefetch_bytes(args_.gate.at(token, head_ * size_.value), size_.value * sizeof(T));
  }

  void prefetch_weights() const {
    for (Index tap = 0; tap < size_.taps; ++tap) {
      for (const Part& part : parts_) {
        prefetch_bytes(args_.conv.at(tap, part.global), part.size * sizeof(float));
      }
    }
  }

  void prepare(Range tokens) {
    for (Index t = 0; t < tokens.size; ++t) {
      for (const Part& part : parts_) {
        const T* raw = part.input.template at<T>(tokens.start + t, head_ * part.size);
        convert(window_row(size_.taps - 1 + t) + part.local, raw, part.size);
      }
    }
    for (Index t = 0; t < tokens.size; ++t) {
      for (const Part& part : parts_) convolve(steps_[t].q + part.local, t, part);
      apply_gates(steps_[t], tokens.start + t);
    }
    __builtin_memmove(window_, window_row(tokens.size),
                      (size_.taps - 1) * size_.channels() * sizeof(float));
  }

  void convolve(float* out, Index t, const Part& part) const {
    for_each_vector(part.size, [&](Index i, Index n) K3_INLINE_LAMBDA {
      Vec total = {};
      for (Index tap = 0; tap < size_.taps; ++tap) {
        total = fma(load(args_.conv.at<float>(tap, part.global) + i, n),
                    load(window_row(t + tap) + part.local + i, n), total);
      }
      store(out + i, total * sigmoid(total), n);
    });
  }

  void apply_gates(Step& step, Index token) const {
    const Index size = size_.key;
    const float eps = args_.qk_eps, bound = args_.lower_bound;
    const float q_scale = inverse_sqrt(dot(step.q, step.q, size) + eps) * inverse_sqrt(size);
    const float k_scale = inverse_sqrt(dot(step.k, step.k, size) + eps);
    step.overlap = dot(step.q, step.k, size) * q_scale * k_scale;
    step.beta = sigmoid(splat(load_one(args_.beta.at<T>(token, head_))))[0];

    const T* raw = args_.decay.at<T>(token, head_ * size);
    const float* bias = args_.dt_bias.at<float>(head_ * size);
    for_each_vector(size, [&](Index i, Index n) K3_INLINE_LAMBDA {
      const Vec z = load(raw + i, n) + load(bias + i, n);
      const Vec decay = exp(args_.bounded ? bound * sigmoid(rate_ * z) : -rate_ * softplus(z));
      const Vec key = load(step.k + i, n) * k_scale;
      store(step.decay + i, decay, n);
      store(step.k + i, key, n);
      store(step.decayed_k + i, decay * key, n);
      store(step.q + i, decay * load(step.q + i, n) * q_scale, n);
    });
  }

  void advance(float* state, Index count) const {
    const Partition bands(size_.value, kTileRows, kBandRows);
    for (Index b = 0; b < bands.size(); ++b) {
      advance_band<true>(state, bands[b], size_.key, steps_[0]);
      for (Index t = 1; t < count; ++t) advance_band<false>(state, bands[b], size_.key, steps_[t]);
    }
  }

  void finish(Range tokens) const {
    const Index size = size_.value;
    for (Index t = 0; t < tokens.size; ++t) {
      float* out = steps_[t].out;
      normalize(out, out, args_.norm_weight.at<float>(), size, args_.eps);
      write_gated_row(args_.out.at(tokens.start + t, head_ * size),
                      args_.gate.at(tokens.start + t, head_ * size), args_.out.dtype, out, size);
    }
  }

  const KdaArgs& args_;
  const Sizes size_;
  const Index head_;
  const float rate_;
  float* const window_;  // [taps - 1 + kChunk][q | k | v] raw inputs, the history first
  const Part parts_[3];
  Step steps_[kChunk];
};

}  // namespace

void kda(const KdaArgs& args, int threads) {
  const Sizes size(args);
  threads = threads_for(args.q.shape[0] * size.heads * size.value * size.key, threads);
  const Scratch<float> scratch(threads * size.scratch_floats());

  parallel_for(args.sequences.size() * size.heads, threads, [&](Index task, int thread) {
    const Index row = task / size.heads, slot = args.slots.int32(row);
    const Span span = args.sequences[row];
    if (span.count == 0 || slot < 0) return;
    const Index after = args.snapshot_after.data ? args.snapshot_after.int32(row) : 0;
    const bool tentative = args.tentative.data && args.tentative.int32(row);
    const FlushDenormals flush;
    with_type(args.q.dtype, [&](auto type) {
      Head<decltype(type)> head(args, task % size.heads, scratch + thread * size.scratch_floats());
      head.run(span, slot, after, after > 0 ? args.snapshot_slots.int32(row) : -1, tentative);
    });
  });
}

}  // namespace k3::K3_ISA
