// Computes the RMS norm and the gated activation, and widens fp8. All work one row at a time.
#include "ops/ops.h"
#include "ops/parallel.h"
#include "simd/fp8.h"
#include "simd/math.h"

namespace k3::K3_ISA {

void widen(const WidenArgs& args, int threads) {
  const Index width = args.x.shape[1];
  parallel_rows(args.x.shape[0], width, threads, [&](Index row, int) {
    read_fp8_row(args.out.at<float>(row), args.x.at(row), width);
  });
}

void rms_norm(const NormArgs& args, int threads) {
  const Index width = args.x.shape[1];
  with_type(args.x.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_rows(args.x.shape[0], width, threads, [&](Index row, int) {
      normalize(args.out.at<T>(row), args.x.at<T>(row), args.weight.at<float>(), width, args.eps);
    });
  });
}

void activate(const ActivationArgs& args, int threads) {
  const Index width = args.gate.shape[1];
  with_type(args.gate.dtype, [&](auto type) {
    using T = decltype(type);
    parallel_rows(args.gate.shape[0], width, threads, [&](Index row, int) {
      const T *gate = args.gate.at<T>(row), *up = args.up.at<T>(row);
      T* out = args.out.at<T>(row);
      const Caps caps = args.caps;
      for_each_vector(width, [&](Index i, Index n) K3_INLINE_LAMBDA {
        store(out + i, gated(load(gate + i, n), load(up + i, n), caps), n);
      });
    });
  });
}

}  // namespace k3::K3_ISA
