#include "ops/ops.h"

#define K3_QUOTE(name) #name
#define K3_NAME_OF(macro) K3_QUOTE(macro)

namespace k3::K3_ISA {

// clang-format off
extern const Kernels kKernels = {
    K3_NAME_OF(K3_ISA),
    linear,
    linears,
    quantize,
    quantize_int4,
    widen,
    add,
    renumber,
    rms_norm,
    activate,
    attn_res,
    route,
    experts,
    read_ahead,
    guess,
    kda,
    mla,
    all_reduce,
    gather_columns,
    read_limit,
    fma_limit,
};
// clang-format on

}  // namespace k3::K3_ISA
