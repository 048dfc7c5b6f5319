"""The ops of Kimi K3, each as a plain-torch reference, a CPU kernel and a Triton kernel.

Rules that hold for every op:

- Activations are bf16 or fp32. Their last dimension is contiguous; the others may have any stride.
- Arithmetic is fp32, rounded to the activations' dtype when a result is stored.
- No size has to be a power of two, and offsets may pass 2**31.
- A sequence's result depends only on its own data. NaN in another sequence, or in unused memory,
  does not reach it.
"""
