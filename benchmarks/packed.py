"""Random weights in each packed format."""

import torch
from torch import Tensor

from k3_kernels.formats import Format, Matrix
from k3_kernels.formats.int4 import Int4
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.formats.nvfp4 import NVFP4

FORMATS: dict[str, Format] = {
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "int4": Int4(32),
    "int4-zeros": Int4(32, zero_points=True),
    "int4-64": Int4(64),
    "int4-128": Int4(128),
    "int4-128-zeros": Int4(128, zero_points=True),
    "int4-rows-zeros": Int4(None, zero_points=True),
    "int4-reordered": Int4(32, zero_points=True, reordered=True),
    "int4-128-reordered": Int4(128, reordered=True),
}


def random_parts(
    format: Format, rows: int, columns: int, scale_dtype: torch.dtype = torch.bfloat16
) -> dict[str, Tensor]:
    """Returns a weight's tensors as a checkpoint stores them. Its rows have a norm of about one."""

    def integers(
        low: int, high: int, shape: tuple[int, ...], dtype: torch.dtype = torch.uint8
    ) -> Tensor:
        return torch.randint(low, high, shape, dtype=dtype)

    shapes = {suffix: part.shape for suffix, part in format.parts(rows, columns).items()}
    codes = integers(0, 256, (rows, columns // 2))
    if format == MXFP4:
        return {"packed": codes, "scale": integers(119, 125, shapes["scale"])}
    if format == NVFP4:
        divisor = (300 + 300 * torch.rand(1)) * columns**0.5
        scales = integers(100, 127, shapes["scale"]).view(torch.float8_e4m3fn)
        return {"packed": codes, "scale": scales, "global_scale": divisor}
    assert isinstance(format, Int4)
    scales = torch.randn(shapes["scale"]) / (5 * columns**0.5)
    parts = {
        "packed": codes.view(torch.int32),
        "scale": scales.to(scale_dtype),
        "shape": torch.tensor([rows, columns]),
    }
    if format.zero_points:
        parts["zero_point"] = integers(-(2**31), 2**31, shapes["zero_point"], torch.int32)
    if format.reordered:
        parts["g_idx"] = torch.randperm(columns).int() // format.group_columns
    return parts


def whole(format: Format, parts: dict[str, Tensor]) -> Matrix:
    rows, size = parts["packed"].view(torch.uint8).shape
    return format.view(parts.__getitem__, range(rows), range(2 * size))


def random_matrix(format: Format, rows: int, columns: int) -> Matrix:
    return whole(format, random_parts(format, rows, columns))
