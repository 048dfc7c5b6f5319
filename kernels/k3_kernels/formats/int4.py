"""int4, as compressed-tensors packs it: a float scale, and perhaps a zero point, for each group.

    weight = (code - zero) · scale          `scales` is bf16, fp16 or fp32 [N, groups]

`zeros` is int32 [⌈N / 8⌉, groups], with row r in nibble r mod 8. Without it, every zero point is 8.
A group is a run of columns, unless GPTQ *reordered* them by their activations. Then
`column_groups`, int32 [K], gives each column's group, and a slice of the columns keeps all scales.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.formats import COLUMN_UNIT, Format, Matrix, Part, codes_of, cut

SCALE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_WHOLE_ROW = 2**30


@dataclass(frozen=True)
class Int4(Format):
    group_size: int | None = 32  # a power of two, from 32 up. With None, a row is one group
    zero_points: bool = False
    reordered: bool = False

    def __str__(self) -> str:
        groups = f"groups of {self.group_size}" if self.group_size else "a scale for each row"
        notes = ", zero points" * self.zero_points + ", activation order" * self.reordered
        return f"int4 ({groups}{notes})"

    @property
    def group_columns(self) -> int:
        return self.group_size or _WHOLE_ROW

    @property
    def column_unit(self) -> int:
        return COLUMN_UNIT if self.reordered else self.group_size or COLUMN_UNIT

    def parts(self, rows: int, columns: int) -> dict[str, Part]:
        groups = -(-columns // self.group_columns)
        parts = {
            "packed": Part((rows, columns // 8), (torch.int32,)),
            "scale": Part((rows, groups), SCALE_DTYPES),
            "shape": Part((2,), (torch.int64, torch.int32)),
        }
        if self.zero_points:
            parts["zero_point"] = Part((-(-rows // 8), groups), (torch.int32,))
        if self.reordered:
            parts["g_idx"] = Part((columns,), (torch.int32,))
        return parts

    def view(self, read: Callable[[str], Tensor], rows: range, columns: range) -> Matrix:
        values = cut(read("packed").view(torch.uint8), rows, columns, 2)
        scales, zeros, column_groups = read("scale"), None, None
        if self.reordered:
            every = self._checked(read("g_idx"), scales.shape[1])
            column_groups, columns = every[columns.start : columns.stop], range(len(every))
        if self.zero_points:
            words = range(rows.start // 8, -(-rows.stop // 8))
            zeros = cut(read("zero_point"), words, columns, self.group_columns)
            if rows.start % 8:
                zeros = _pack_zeros(_unpack_zeros(zeros)[rows.start % 8 :][: len(rows)])
        scales = cut(scales, rows, columns, self.group_columns)
        return Matrix(values, scales, self, zeros, column_groups)

    def decode(self, matrix: Matrix) -> Tensor:
        assert matrix.scales is not None
        (rows, columns), groups = matrix.shape, matrix.column_groups
        if groups is None:
            groups = torch.arange(columns, device=matrix.values.device) // self.group_columns
        zeros = 8 if matrix.zeros is None else _unpack_zeros(matrix.zeros)[:rows, groups]
        return (codes_of(matrix.values).float() - zeros) * matrix.scales.float()[:, groups]

    def _checked(self, column_groups: Tensor, groups: int) -> Tensor:
        least, most = map(int, column_groups.aminmax())
        if least == -1:  # so compressed-tensors marks a weight that GPTQ left in order
            return torch.arange(len(column_groups)).int() // self.group_columns
        if least < 0 or most >= groups:
            raise ValueError(f"has a g_idx from {least} to {most}, but only {groups} groups")
        return column_groups


def _shifts(like: Tensor) -> Tensor:
    return torch.arange(0, 32, 4, dtype=torch.int32, device=like.device)[:, None]


def _unpack_zeros(words: Tensor) -> Tensor:
    return (words[:, None] >> _shifts(words) & 0xF).flatten(0, 1)


def _pack_zeros(zeros: Tensor) -> Tensor:
    eights = F.pad(zeros, (0, 0, 0, -len(zeros) % 8)).unflatten(0, (-1, 8))
    return (eights << _shifts(zeros)).sum(1, dtype=torch.int32)
