"""A draft's attention in plain torch. Neither host has a kernel for it on our CPU platform."""

import torch
import torch.nn.functional as F
from torch import Tensor


def first_visible(past: int, window: int | None) -> int:
    """Returns the first position that a block sees, if it follows `past` tokens."""
    return 0 if window is None else max(past - window + 1, 0)


def attend_block(
    query: Tensor, keys: Tensor, values: Tensor, causal: bool, window: int | None
) -> Tensor:
    """Attends one sequence's block [B, H, d] to keys and values [L, key heads, d], its own last.

    A row sees positions that are fewer than `window` away, and only earlier ones if `causal`.
    """
    positions = torch.arange(len(keys))
    behind = positions[-len(query) :, None] - positions
    visible = behind.abs() < (window or len(keys))
    if causal:
        visible &= behind >= 0
    # Without bf16 instructions, torch's attention is several times slower in bf16.
    q, k, v = (x.float().transpose(0, 1)[None] for x in (query, keys, values))
    attended = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)
    return attended[0].transpose(0, 1).to(query.dtype)
