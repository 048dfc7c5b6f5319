#include "ops/ops.h"

#define K3_QUOTE(name) #name
#define K3_NAME_OF(macro) K3_QUOTE(macro)

namespace k3::K3_ISA {

extern const Kernels kKernels = {
    K3_NAME_OF(K3_ISA), linear, quantize, widen, rms_norm,   activate,  attn_res, route,
    experts,            kda,    mla,      read_limit, fma_limit,
};

}  // namespace k3::K3_ISA
