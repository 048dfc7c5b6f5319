import triton
import triton.language as tl
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.library import library_op
from k3_kernels.triton_layout import Rows, rows
from k3_kernels.triton_numerics import sigmoid, store

_BLOCK = tl.constexpr(1024)


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    out = gate.new_empty(gate.shape)
    _launch(out, gate, up, activation.gate_cap, activation.up_cap)
    return out


@library_op("triton_activate", mutates=("out",))
def _launch(
    out: Tensor, gate: Tensor, up: Tensor, gate_cap: float | None, up_cap: float | None
) -> None:
    tokens, width = gate.shape
    _activate[(tokens, triton.cdiv(width, _BLOCK.value))](
        out=out, gate=rows(gate), up=rows(up), GATE_CAP=gate_cap, UP_CAP=up_cap, WIDTH=width
    )


@triton.jit
def _activate(
    out: tl.tensor,
    gate: Rows,
    up: Rows,
    GATE_CAP: tl.constexpr,
    UP_CAP: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _BLOCK + tl.arange(0, _BLOCK)
    inside = columns < WIDTH
    a = tl.load(gate.base + token * gate.stride + columns, inside, 0.0).to(tl.float32)
    b = tl.load(up.base + token * up.stride + columns, inside, 0.0).to(tl.float32)
    store(out + token * WIDTH + columns, gated(a, b, GATE_CAP, UP_CAP), inside)


@triton.jit
def gated(
    gate: tl.tensor, up: tl.tensor, GATE_CAP: tl.constexpr, UP_CAP: tl.constexpr
) -> tl.tensor:
    return _cap(gate, GATE_CAP) * sigmoid(gate) * _cap(up, UP_CAP)


@triton.jit
def _cap(x: tl.tensor, LIMIT: tl.constexpr) -> tl.tensor:
    """Returns LIMIT · tanh(x / LIMIT), by a series near 0, where the exponential form cancels."""
    if LIMIT is not None:
        y = x * (1 / LIMIT)
        square = y * y
        series = 1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315)))
        x = tl.where(square < 1 / 16, x * series, LIMIT - 2 * LIMIT / (tl.exp(2 * y) + 1))
    return x
