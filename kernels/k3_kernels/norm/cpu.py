import torch
from torch import Tensor

from k3_kernels.cpu_runtime import FLOATS, launch, require
from k3_kernels.library import library_op


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    require("x", x, [None, None], FLOATS)
    require("weight", weight, x.shape[1:], [torch.float32])
    out = x.new_empty(x.shape)
    _rms_norm(out, x, weight, eps)
    return out


@library_op("cpu_rms_norm", mutates=("out",))
def _rms_norm(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    launch("rms_norm", out, x, weight, eps)
