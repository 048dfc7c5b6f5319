"""Random weights in each packed format, and an fp64 oracle that reads the stored tensors."""

import torch

from k3_kernels.formats.int4 import Int4
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.formats.nvfp4 import NVFP4

FORMATS = {
    "mxfp4": MXFP4,
    "nvfp4": NVFP4,
    "int4": Int4(32),
    "int4-64": Int4(64),
    "int4-128-zeros": Int4(128, zero_points=True),
    "int4-rows-zeros": Int4(None, zero_points=True),
    "int4-reordered": Int4(32, zero_points=True, reordered=True),
}
_E2M1 = [0, 0.5, 1, 1.5, 2, 3, 4, 6]


def random_parts(format, rows, columns, scale_dtype=torch.bfloat16, generator=None):
    """A weight's tensors as a checkpoint stores them. Its rows have a norm of about one."""

    def integers(low, high, shape, dtype=torch.uint8):
        return torch.randint(low, high, shape, dtype=dtype, generator=generator)

    shapes = {suffix: part.shape for suffix, part in format.parts(rows, columns).items()}
    codes = integers(0, 256, (rows, columns // 2))
    if format == MXFP4:
        return {"packed": codes, "scale": integers(119, 125, shapes["scale"])}
    if format == NVFP4:
        divisor = (300 + 300 * torch.rand(1, generator=generator)) * columns**0.5
        scales = integers(100, 127, shapes["scale"]).view(torch.float8_e4m3fn)
        return {"packed": codes, "scale": scales, "global_scale": divisor}
    scales = torch.randn(shapes["scale"], generator=generator) / (5 * columns**0.5)
    parts = {
        "packed": codes.view(torch.int32),
        "scale": scales.to(scale_dtype),
        "shape": torch.tensor([rows, columns]),
    }
    if format.zero_points:
        parts["zero_point"] = integers(-(2**31), 2**31, shapes["zero_point"], torch.int32)
    if format.reordered:
        parts["g_idx"] = torch.randperm(columns, generator=generator).int() // format.group_size
    return parts


def whole(format, parts):
    rows, size = parts["packed"].view(torch.uint8).shape
    return format.view(parts.__getitem__, range(rows), range(2 * size))


def oracle(format, parts):
    packed, scales = parts["packed"], parts["scale"]
    a_word = 2 * packed.itemsize
    row, column = torch.arange(len(packed))[:, None], torch.arange(packed.shape[1] * a_word)
    codes = packed.long()[:, column // a_word] >> 4 * (column % a_word) & 15
    if format in (MXFP4, NVFP4):
        values = torch.tensor(_E2M1).double()[codes % 8] * (1 - codes // 8 * 2)
        if format == MXFP4:
            return values * 2 ** (scales.double()[:, column // 32] - 127)
        return values * scales.double()[:, column // 16] / parts["global_scale"].double()
    group = parts.get("g_idx", column // (format.group_size or len(column))).long()
    zeros = 8
    if format.zero_points:
        zeros = parts["zero_point"].long()[row // 8, group] >> 4 * (row % 8) & 15
    return (codes - zeros) * scales.double()[:, group]
