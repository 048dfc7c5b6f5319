"""Multiplies x [T, K] by the transpose of a weight [N, K].

The weight is bf16 or fp32 whatever x is, so that it can stay mapped from the checkpoint. Its rows
may have any stride, as when a rank holds some of its columns. It may also be a `Matrix` in one of
the packed formats, or rounded by `int8.py` or `int4.py`.
"""

from torch import Tensor

from k3_kernels.formats import Matrix
from k3_kernels.linear.rounded import Rounded

Weight = Tensor | Matrix | Rounded
