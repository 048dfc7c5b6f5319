from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.cpu_runtime import FLOATS, launch, prefers_onednn, require
from k3_kernels.formats import Matrix
from k3_kernels.formats.cpu import Description, check, describe
from k3_kernels.library import library_op
from k3_kernels.linear import Weight
from k3_kernels.linear.int8 import Int8Weight
from k3_kernels.linear.rounded import ROUNDINGS, Rounded, Width, width_of
from k3_kernels.pages import prefer_huge_pages

# Below this, reading the weights costs more than the arithmetic that bf16 instructions speed up.
_ONEDNN_MIN_TOKENS = 21
_MOST_PROJECTIONS = 6  # as in kernels.h
_FIELDS = len(Description._fields)


def linear(
    x: Tensor, weight: Weight, out_dtype: torch.dtype | None = None, *, invariant: bool = False
) -> Tensor:
    """Returns x @ weight.T. With `invariant`, a token's bits do not depend on its batch."""
    out = _empty_product(x, weight, out_dtype)
    if not isinstance(weight, Tensor):
        _linear_packed(out, x, _describe(weight), invariant)
    elif not invariant and _suits_onednn(x, weight, out.dtype) and prefers_onednn():
        return F.linear(x, weight)
    else:
        _linear(out, x, weight, invariant)
    return out


def linears(x: Tensor, weights: Sequence[Weight], *, invariant: bool = False) -> list[Tensor]:
    """Returns what `linear` would for each weight, but shares all their rows among the threads."""
    if len(x) >= _ONEDNN_MIN_TOKENS and not invariant and prefers_onednn():
        return [linear(x, weight) for weight in weights]
    outs = [_empty_product(x, weight, None) for weight in weights]
    for start in range(0, len(weights), _MOST_PROJECTIONS):
        some = slice(start, start + _MOST_PROJECTIONS)
        _linears(outs[some], x, [n for w in weights[some] for n in _describe(w)], invariant)
    return outs


def quantize(weight: Tensor, width: Width) -> Rounded:
    """Rounds a weight as the reference does, but with no temporary tensors."""
    require("weight", weight, [None, None], FLOATS)
    rounding, (rows, columns) = ROUNDINGS[width], weight.shape
    arrays = [
        torch.empty(shape, dtype=dtype, device="cpu")
        for shape, dtype in rounding.arrays(rows, columns).values()
    ]
    prefer_huge_pages(arrays[0])
    launch("quantize" if width == "int8" else "quantize_int4", *arrays, weight)
    return rounding.weight(*arrays, columns)


def _empty_product(x: Tensor, weight: Weight, out_dtype: torch.dtype | None) -> Tensor:
    """Checks the operands, and makes room for their product."""
    require("x", x, [None, None], FLOATS)
    if isinstance(weight, Tensor):
        require("weight", weight, [None, x.shape[1]], FLOATS)
    elif isinstance(weight, Matrix):
        check("weight", weight, None, x.shape[1])
    else:
        require("x", x, [None, weight.columns], FLOATS)
        arrays = ROUNDINGS[width_of(weight)].arrays(len(weight.values), weight.columns)
        for name, (shape, dtype) in arrays.items():
            require(name, getattr(weight, name), shape, [dtype])
    if out_dtype not in (None, *FLOATS):
        raise ValueError(f"out_dtype is {out_dtype}, but must be bf16 or fp32")
    rows = len(weight if isinstance(weight, Tensor) else weight.values)
    return x.new_empty(x.shape[0], rows, dtype=out_dtype)


def _describe(weight: Weight) -> Description:
    if isinstance(weight, Tensor | Matrix):
        return describe(weight if isinstance(weight, Matrix) else Matrix(weight))
    if isinstance(weight, Int8Weight):
        return describe(Matrix(weight.values, weight.scales))
    return describe(Matrix(weight.values, weight.scales[:, None], zeros=weight.grids))


def _suits_onednn(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> bool:
    return (
        x.shape[0] >= _ONEDNN_MIN_TOKENS
        and x.dtype == weight.dtype == out_dtype == torch.bfloat16
        and weight.is_contiguous()
        and weight.data_ptr() % weight.element_size() == 0
    )


@library_op("cpu_linear", mutates=("out",))
def _linear(out: Tensor, x: Tensor, weight: Tensor, invariant: bool) -> None:
    launch("linear", out, x, *_describe(weight), invariant)


@library_op("cpu_linear_packed", mutates=("out",))
def _linear_packed(out: Tensor, x: Tensor, description: Sequence[int], invariant: bool) -> None:
    launch("linear", out, x, *description, invariant)


@library_op("cpu_linears", mutates=("outs",))
def _linears(outs: list[Tensor], x: Tensor, descriptions: Sequence[int], invariant: bool) -> None:
    projections: list[Tensor | int | None] = []
    for n, out in enumerate(outs):
        projections += out, *descriptions[n * _FIELDS : (n + 1) * _FIELDS]
    unused = [None, *[0] * _FIELDS] * (_MOST_PROJECTIONS - len(outs))
    launch("linears", x, invariant, len(outs), *projections, *unused)
