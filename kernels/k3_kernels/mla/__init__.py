"""Runs gated multi-head latent attention, with no RoPE, over a paged cache. Returns [T, H·V].

query   [T, H, N + R]    per head [q_n | q_r]
latent  [T, L + R]       [c | r] of the new tokens, which the op adds to the cache
kv_b    [H, N + V, L]    per head, maps c to [k | v]; bf16 or fp32
gate    [T, H·V] or None

score = (q_n · k + q_r · r) / sqrt(N + R)          causal softmax
return Σ softmax(score) · v ⊙ sigmoid(gate)
"""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True, slots=True)
class MlaCache:
    """One layer's pages, and the page table of this step.

    Token t of sequence b is `pages[page_table[b, t // P], t % P]`, for any page size P ≥ 1.
    Table entries past a sequence's length are undefined. Sequences may share pages, and one may
    read what another writes in the same step, so all writes come before any read.

    fp8 pages hold each row rounded as `fp8.as_stored` does. A new token attends to its own row as
    stored too, so the result does not depend on how a sequence is cut into steps.
    """

    pages: Tensor  # [pages, P, L + R] in the activations' dtype, or in fp8
    page_table: Tensor  # int32 [B, width]; rows may have any stride
    has_new_rows: bool = False  # they are stored already, so a kernel need not write them again
