// Computes sums, the RMS norm and the gated activation, and widens fp8. All work a row at a time.
#include "ops/ops.h"
#include "ops/parallel.h"
#include "simd/fp8.h"
#include "simd/math.h"

namespace k3::K3_ISA {

void widen(const WidenArgs& args, int threads) {
  const Index width = args.x.shape[1];
  parallel_rows(args.x.shape[0], width, threads, [&](Index row, int) {
    constexpr Index kPiece = 128;
    for (Index start = 0; start < width; start += kPiece) {
      const Index size = min(kPiece, width - start);
      float values[kPiece];
      read_fp8_row(values, args.x.at(row, start), size);
      // Every fp8 value is a bf16, so the upper halves need no rounding.
      std::uint16_t* out = args.out.at<std::uint16_t>(row, start);
      for (Index i = 0; i < size; ++i) {
        std::uint32_t bits;
        __builtin_memcpy(&bits, values + i, sizeof bits);
        out[i] = bits >> 16;
      }
    }
  });
}

void add(const AddArgs& args, int threads) {
  const Tensor &out = args.out, &a = args.a, &b = args.b;
  const Index width = out.shape[1];
  parallel_rows(out.shape[0], width, threads, [&](Index row, int) {
    constexpr Index kPiece = 256;
    for (Index start = 0; start < width; start += kPiece) {
      const Index size = min(kPiece, width - start);
      float sums[kPiece], terms[kPiece];
      a.data ? read_row(sums, a.at(row, start), a.dtype, size) : fill_zero(sums, size);
      if (b.data) {
        read_row(terms, b.at(row, start), b.dtype, size);
        for (Index i = 0; i < size; ++i) sums[i] += terms[i];
      }
      write_row(out.at(row, start), out.dtype, sums, size);
    }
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
