"""Rounding and matrix products that mean the same on a GPU and in Triton's interpreter.

The interpreter truncates when it casts to bf16, and multiplies bf16 matrices as if their bits were
integers. On a GPU, a product of fp32 matrices defaults to tf32. So kernels use these instead.
"""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Rounds to the nearest value of `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, 0x7FC00000, bits)
        x = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.uint16).to(dtype, bitcast=True)
    return x.to(dtype)


@triton.jit
def store(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers, narrow(values, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, addend: tl.tensor = None) -> tl.tensor:
    """Returns a @ b + addend, summed in fp32."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, addend, input_precision="ieee")


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    """Returns sigmoid(x) to a few ulps. `tl.sigmoid` keeps subnormals, at twice the cost."""
    root = tl.rsqrt(1 + tl.exp2(x * -LOG2_E))
    return root * root
