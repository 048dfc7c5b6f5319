"""MXFP4: four-bit floats (e2m1), with one power-of-two scale for 32 columns. 4.25 bits a weight.

weight = e2m1(code) · 2^(scale - 127)          `scales` is uint8 [N, K / 32]
"""

from collections.abc import Callable

import torch
from torch import Tensor

from k3_kernels.formats import Format, Matrix, Part, codes_of, cut

GROUP_SIZE = 32

_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Mxfp4(Format):
    def __str__(self) -> str:
        return "MXFP4"

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        return {
            "packed": Part((rows, columns // 2), (torch.uint8,)),
            "scale": Part((rows, columns // GROUP_SIZE), (torch.uint8,)),
        }

    def view(self, read: Callable[[str], Tensor], rows: range, columns: range) -> Matrix:
        values = cut(read("packed"), rows, columns, 2)
        return Matrix(values, cut(read("scale"), rows, columns, GROUP_SIZE), self)

    def decode(self, matrix: Matrix) -> Tensor:
        assert matrix.scales is not None
        return decode(matrix.values, matrix.scales)


MXFP4 = Mxfp4()


def decode(packed: Tensor, scales: Tensor) -> Tensor:
    return scaled_e2m1(packed, scales.view(torch.float8_e8m0fnu).float())


def scaled_e2m1(packed: Tensor, factors: Tensor) -> Tensor:
    """Decodes bytes [N, K / 2] to fp32 [N, K], and multiplies each group by its factor."""
    magnitudes = torch.tensor(_MAGNITUDES, dtype=torch.float32, device=packed.device)
    values = torch.cat([magnitudes, -magnitudes])[codes_of(packed).int()]
    return (values.unflatten(1, (factors.shape[1], -1)) * factors[..., None]).flatten(1)
