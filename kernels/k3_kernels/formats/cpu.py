"""Checks a weight, and describes it to the C++ library, whose ops/formats.h decodes it."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

import torch
from torch import Tensor

from k3_kernels.cpu_runtime import DTYPE_CODES, FLOATS, require
from k3_kernels.formats import COLUMN_UNIT, Format, Matrix, int4, mxfp4, nvfp4

# As `ReorderedInt4Format::kMaxScales` in ops/int4.h.
MOST_REORDERED_GROUPS = 2048
_BYTES = (torch.uint8,)


class Encoding(IntEnum):
    """Follows `Encoding` in matrix.h."""

    FLOAT32 = 0
    BFLOAT16 = 1
    INT8 = 2
    MXFP4 = 3
    NVFP4 = 4
    INT4 = 5
    REORDERED_INT4 = 6
    INTEGER_MXFP4 = 7
    ROUNDED_INT4 = 8
    INTEGER_INT4 = 9


class Description(NamedTuple):
    """Follows `Matrix` in matrix.h. It holds addresses, so the weight must outlive it."""

    values: int
    stride: int
    scales: int
    scale_stride: int
    zeros: int
    zero_stride: int
    column_groups: int
    divisor: int
    encoding: int
    rows: int
    scale_dtype: int
    scales_a_row: int
    group_shift: int


def check(name: str, matrix: Matrix, rows: int | None, columns: int) -> None:
    """Raises ValueError unless a kernel can read the matrix as one of this shape."""
    if (format := matrix.format) is None:
        if matrix.scales is not None:
            raise ValueError(f"{name} has scales, but no format")
        return require(name, matrix.values, (rows, columns), FLOATS)
    if columns % COLUMN_UNIT:
        raise ValueError(f"{name} has {columns} columns, but {format} needs {COLUMN_UNIT}s of them")
    require(name, matrix.values, (rows, columns // 2), _BYTES)
    return _CHECKS[type(format)](name, matrix, format, len(matrix.values), columns)


def describe(matrix: Matrix) -> Description:
    values, scales, format, zeros, column_groups, divisor = matrix
    encoding, group_shift = _encoding(format, values.dtype)
    return Description(
        *_rows(values),
        *_rows(scales),
        *_rows(zeros),
        _rows(column_groups)[0],
        _rows(divisor)[0],
        encoding.value,
        values.shape[0],
        *((0, 0) if scales is None else (DTYPE_CODES[scales.dtype], scales.shape[1])),
        group_shift,
    )


def _rows(part: Tensor | None) -> tuple[int, int]:
    return (0, 0) if part is None else (part.data_ptr(), part.stride(0) * part.element_size())


def _encoding(format: Format | None, dtype: torch.dtype) -> tuple[Encoding, int]:
    if format is None:
        return _UNPACKED[dtype], 0
    if isinstance(format, int4.Int4):
        shift = (format.group_columns // COLUMN_UNIT).bit_length() - 1
        return Encoding.REORDERED_INT4 if format.reordered else Encoding.INT4, shift
    return _PACKED[format], 0


def _require_part(name: str, part: Tensor | None, *wanted: Any) -> Tensor:
    if part is None:
        raise ValueError(f"{name} are missing")
    require(name, part, *wanted)
    return part


def _check_mxfp4(name: str, matrix: Matrix, _: Format, rows: int, columns: int) -> None:
    _require_part(f"{name} scales", matrix.scales, (rows, columns // mxfp4.GROUP_SIZE), _BYTES)


def _check_nvfp4(name: str, matrix: Matrix, _: Format, rows: int, columns: int) -> None:
    _require_part(f"{name} scales", matrix.scales, (rows, columns // nvfp4.GROUP_SIZE), _BYTES)
    _require_part(f"{name} divisors", matrix.divisor, (1,), (torch.float32,))


def _check_int4(name: str, matrix: Matrix, format: int4.Int4, rows: int, columns: int) -> None:
    in_order = None if format.reordered else -(-columns // format.group_columns)
    scales = _require_part(f"{name} scales", matrix.scales, (rows, in_order), int4.SCALE_DTYPES)
    groups = scales.shape[1]
    if format.zero_points or matrix.zeros is not None:
        _require_part(f"{name} zeros", matrix.zeros, (-(-rows // 8), groups), (torch.int32,))
    if format.reordered:
        _require_part(f"{name} column groups", matrix.column_groups, (columns,), (torch.int32,))
        if not 0 < groups <= MOST_REORDERED_GROUPS:
            raise ValueError(f"{name} has {groups} groups, not 1 to {MOST_REORDERED_GROUPS}")


_UNPACKED = {
    torch.float32: Encoding.FLOAT32,
    torch.bfloat16: Encoding.BFLOAT16,
    torch.int8: Encoding.INT8,
    torch.uint8: Encoding.ROUNDED_INT4,
}
_PACKED: dict[Format, Encoding] = {mxfp4.MXFP4: Encoding.MXFP4, nvfp4.NVFP4: Encoding.NVFP4}
_CHECKS: dict[type[Format], Callable[[str, Matrix, Any, int, int], None]] = {
    mxfp4.Mxfp4: _check_mxfp4,
    nvfp4.Nvfp4: _check_nvfp4,
    int4.Int4: _check_int4,
}
