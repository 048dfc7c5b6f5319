"""Picks each token's experts from fp32 logits [T, E] and an fp32 bias [E].

    s = sigmoid(logits)
    ids = the top_k largest of s + bias                int32 [T, top_k], in any order
    weights = s[ids] / (Σ s[ids] + 1e-20) · scale      fp32 [T, top_k]

With several groups, only the `top_groups` whose two best biased scores sum highest take part.
The ids are distinct and in range even where the logits are NaN.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Routing:
    top_k: int
    scale: float = 1.0
    renormalize: bool = True
    groups: int = 1
    top_groups: int = 1
