import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.cpu_runtime import FLOATS, launch, prefers_onednn, require
from k3_kernels.library import library_op

# Below this, reading the weights costs more than the arithmetic that bf16 instructions speed up.
_ONEDNN_MIN_TOKENS = 21


def linear(x: Tensor, weight: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    require("x", x, [None, None], FLOATS)
    require("weight", weight, [None, x.shape[1]], FLOATS)
    out_dtype = out_dtype or x.dtype
    if out_dtype not in FLOATS:
        raise ValueError(f"out_dtype is {out_dtype}, but must be bf16 or fp32")
    if _suits_onednn(x, weight, out_dtype) and prefers_onednn():
        return F.linear(x, weight)
    out = x.new_empty(x.shape[0], weight.shape[0], dtype=out_dtype)
    _linear(out, x, weight)
    return out


def _suits_onednn(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> bool:
    return (
        x.shape[0] >= _ONEDNN_MIN_TOKENS
        and x.dtype == weight.dtype == out_dtype == torch.bfloat16
        and weight.is_contiguous()
        and weight.data_ptr() % weight.element_size() == 0
    )


@library_op("cpu_linear", mutates=("out",))
def _linear(out: Tensor, x: Tensor, weight: Tensor) -> None:
    launch("linear", out, x, weight)
