"""The ops of Kimi K3, each as a plain-torch reference, a CPU kernel and a Triton kernel.

Rules that hold for every op:

- Activations are bf16 or fp32. Their last dimension is dense; the others may have any stride.
- Arithmetic is fp32, rounded to the activations' dtype when a result is stored.
- No size has to be a power of two, and offsets may pass 2**31.
- Memory that a call does not own may hold anything, NaN included. So may one sequence's data:
  neither reaches another sequence's result.
"""
