"""NVFP4: four-bit floats (e2m1), with one fp8 scale for 16 columns. 4.5 bits a weight.

    weight = e2m1(code) · e4m3(scale) / divisor    `scales` is uint8 [N, K / 16]; `divisor` fp32 [1]

The divisor is the checkpoint's `weight_global_scale`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from k3_kernels.formats import Format, Matrix, Part, cut
from k3_kernels.formats.mxfp4 import scaled_e2m1

GROUP_SIZE = 16


class Nvfp4(Format):
    def __str__(self) -> str:
        return "NVFP4"

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        return {
            "packed": Part((rows, columns // 2), (torch.uint8,)),
            "scale": Part((rows, columns // GROUP_SIZE), (torch.float8_e4m3fn,)),
            "global_scale": Part((1,), (torch.float32,)),
        }

    def view(self, read: Callable[[str], Tensor], rows: range, columns: range) -> Matrix:
        values = cut(read("packed"), rows, columns, 2)
        scales = cut(read("scale").view(torch.uint8), rows, columns, GROUP_SIZE)
        return Matrix(values, scales, self, divisor=read("global_scale"))

    def decode(self, matrix: Matrix) -> Tensor:
        assert matrix.scales is not None
        assert matrix.divisor is not None
        factors = matrix.scales.view(torch.float8_e4m3fn).float() / matrix.divisor
        return scaled_e2m1(matrix.values, factors)


NVFP4 = Nvfp4()
