// A torch tensor, as `cpu_runtime.launch` describes it.
#pragma once

#include <cstdint>

// The linker keeps one copy of an inline function, and may keep the one that was compiled for
// AVX-512. So a function that instruction sets share is either defined in a .cpp file or marked
// with this, and code under ops/ and simd/ instantiates no template of the standard library.
#define K3_INLINE inline __attribute__((always_inline))

namespace k3 {

using Index = std::int64_t;
using Byte = std::uint8_t;

enum class Dtype : Index {
  kFloat32,
  kBfloat16,
  kUint8,
  kInt32,
  kInt64,
  kInt8,
  kFp8,
  kFloat16,
  kUint16,
};

struct Tensor {
  Byte* data;  // null for an argument that was left out
  Dtype dtype;
  Index shape[4];
  Index stride[4];  // in bytes

  template <class T = Byte>
  K3_INLINE T* at(Index i = 0, Index j = 0, Index k = 0) const {
    return reinterpret_cast<T*>(data + i * stride[0] + j * stride[1] + k * stride[2]);
  }

  K3_INLINE Index int32(Index i, Index j = 0) const { return *at<std::int32_t>(i, j); }
};

}  // namespace k3
