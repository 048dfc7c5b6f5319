// What the decoders in ops/formats.h have in common.
#pragma once

#include "matrix.h"
#include "simd/vec.h"

namespace k3::K3_ISA {

constexpr int kGroup = 32;

template <bool Paired>
struct Decoded {
  static constexpr bool kPaired = Paired;
  static constexpr int kWords = Paired ? kGroup / 2 : kGroup, kParts = kWords / kLanes;
  // Whether only one token is streamed. For a few more, the buffered product then stands in.
  static constexpr bool kStreamsOnlyOne = false;
  // Whether `decode` accepts a Row whose two pointers were moved on by some groups.
  static constexpr bool kRowsMove = true;

  // Opens a run of up to kMaxRun of a row's groups. The result lasts until the next is opened.
  static constexpr Index kMaxRun = Index(1) << 40;
  struct Reader {
    K3_INLINE Row open(const Matrix& weight, Index row, Index, Index) { return weight.row(row); }
  };

  // Calls body with a faster decoder for this weight, and says whether there is one.
  template <class Body>
  static K3_INLINE bool with_variant(const Matrix&, Body) {
    return false;
  }
};

}  // namespace k3::K3_ISA
