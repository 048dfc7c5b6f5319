import triton
import triton.language as tl
from torch import Tensor
from triton import next_power_of_2

from k3_kernels.library import library_op
from k3_kernels.triton_layout import Rows, rows
from k3_kernels.triton_numerics import store
from k3_kernels.triton_runtime import current_gpu


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    _launch(out, x, weight, eps)
    return out


@library_op("triton_rms_norm", mutates=("out",))
def _launch(out: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    tokens, width = x.shape
    warps = current_gpu().warps(next_power_of_2(width), per_thread=16)
    _rms_norm[(tokens,)](out=out, x=rows(x), weight=weight, eps=eps, WIDTH=width, num_warps=warps)


@triton.jit
def _rms_norm(
    out: tl.tensor, x: Rows, weight: tl.tensor, eps: tl.float32, WIDTH: tl.constexpr
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, next_power_of_2(WIDTH))
    inside = columns < WIDTH
    values = tl.load(x.base + token * x.stride + columns, inside, 0.0).to(tl.float32)
    scaled = values * tl.load(weight + columns, inside, 0.0)
    scaled *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    store(out + token * WIDTH + columns, scaled, inside)
