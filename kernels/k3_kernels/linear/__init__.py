"""Multiplies x [T, K] by the transpose of a weight [N, K].

The weight is bf16 or fp32 whatever x is, so that it can stay mapped from the checkpoint. Its rows
may have any stride, as when a rank holds some of its columns. It may also be a `Matrix` in one of
the packed formats.
"""
