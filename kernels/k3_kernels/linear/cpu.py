from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.cpu_runtime import FLOATS, launch, prefers_onednn, require
from k3_kernels.formats import Matrix
from k3_kernels.formats.cpu import check, describe
from k3_kernels.library import library_op
from k3_kernels.linear.int8 import GROUP_SIZE, Int8Weight
from k3_kernels.pages import prefer_huge_pages

# Below this, reading the weights costs more than the arithmetic that bf16 instructions speed up.
_ONEDNN_MIN_TOKENS = 21


def linear(
    x: Tensor,
    weight: Tensor | Matrix,
    out_dtype: torch.dtype | None = None,
    *,
    invariant: bool = False,
) -> Tensor:
    """Returns x @ weight.T. With `invariant`, a token's bits do not depend on its batch."""
    require("x", x, [None, None], FLOATS)
    if isinstance(weight, Matrix):
        check("weight", weight, None, x.shape[1])
        out = _empty_product(x, weight.values, out_dtype)
        _linear_packed(out, x, describe(weight), invariant)
        return out
    require("weight", weight, [None, x.shape[1]], FLOATS)
    out = _empty_product(x, weight, out_dtype)
    if not invariant and _suits_onednn(x, weight, out.dtype) and prefers_onednn():
        return F.linear(x, weight)
    _linear(out, x, weight, None, invariant)
    return out


def quantize(weight: Tensor) -> Int8Weight:
    """Rounds a weight to int8 as `int8.quantize` does, but with no temporary tensors."""
    require("weight", weight, [None, None], FLOATS)
    rows, columns = weight.shape
    groups = -(-columns // GROUP_SIZE)
    values = torch.empty(rows, groups * GROUP_SIZE, dtype=torch.int8, device="cpu")
    scales = torch.empty(rows, groups, dtype=torch.bfloat16, device="cpu")
    prefer_huge_pages(values)
    launch("quantize", values, scales, weight)
    return Int8Weight(values, scales, columns)


def linear_int8(
    x: Tensor, weight: Int8Weight, out_dtype: torch.dtype | None = None, *, invariant: bool = False
) -> Tensor:
    values, scales, columns = weight
    groups = -(-columns // GROUP_SIZE)
    require("x", x, [None, columns], FLOATS)
    require("values", values, [None, groups * GROUP_SIZE], [torch.int8])
    require("scales", scales, [len(values), groups], [torch.bfloat16])
    out = _empty_product(x, values, out_dtype)
    _linear(out, x, values, scales, invariant)
    return out


def _empty_product(x: Tensor, weight: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    if out_dtype not in (None, *FLOATS):
        raise ValueError(f"out_dtype is {out_dtype}, but must be bf16 or fp32")
    return x.new_empty(x.shape[0], weight.shape[0], dtype=out_dtype)


def _suits_onednn(x: Tensor, weight: Tensor, out_dtype: torch.dtype) -> bool:
    return (
        x.shape[0] >= _ONEDNN_MIN_TOKENS
        and x.dtype == weight.dtype == out_dtype == torch.bfloat16
        and weight.is_contiguous()
        and weight.data_ptr() % weight.element_size() == 0
    )


@library_op("cpu_linear", mutates=("out",))
def _linear(out: Tensor, x: Tensor, weight: Tensor, scales: Tensor | None, invariant: bool) -> None:
    launch("linear", out, x, *describe(Matrix(weight, scales)), invariant)


@library_op("cpu_linear_packed", mutates=("out",))
def _linear_packed(out: Tensor, x: Tensor, description: Sequence[int], invariant: bool) -> None:
    launch("linear", out, x, *description, invariant)
