"""Computes Kimi Delta Attention, from the raw projections to the gated norm. Returns [T, H·V].

With H heads of key size K and value size V, for each token and head:

    q, k, v = silu(causal_conv(q | k | v))
    q       = q / sqrt(Σq² + 1e-6) / sqrt(K)
    k       = k / sqrt(Σk² + 1e-6)
    z       = decay + dt_bias
    g       = lower_bound · sigmoid(exp(a_log) · z)    or, with no bound, -exp(a_log) · softplus(z)
    S       = S · diag(exp g)
    S       = S + sigmoid(beta) · (v - S k) kᵀ
    return rms_norm(S q, norm_weight) ⊙ sigmoid(gate)
"""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

QK_NORM_EPS = 1e-6


class KdaInputs(NamedTuple):
    q: Tensor  # [T, H·K]
    k: Tensor  # [T, H·K]
    v: Tensor  # [T, H·V]
    decay: Tensor  # [T, H·K]
    beta: Tensor  # [T, H]
    gate: Tensor  # [T, H·V]


@dataclass(frozen=True, slots=True)
class KdaWeights:
    """One layer's KDA parameters. All tensors are contiguous fp32."""

    conv: Tensor  # [W, C], oldest tap first; C = all q, all k, all v
    a_log: Tensor  # [H]
    dt_bias: Tensor  # [H·K]
    norm_weight: Tensor  # [V]
    lower_bound: float | None
    eps: float


@dataclass(frozen=True, slots=True)
class KdaCache:
    """One layer's state pool, and the slots that this step uses.

    A sequence's slot is updated in place. A sequence with no past starts from zeros, whatever its
    slot holds. A negative slot marks padding.

    Where `snapshot_after[b]` is n > 0, the history and state after n of sequence b's new tokens are
    also written to `snapshot_slots[b]`, which is no sequence's own slot. n may be any number up to
    the count of new tokens.

    Where `tentative[b]` is not 0, sequence b's own slot is only read. `replay.py` says why.

    A bf16 state is carried through the step in fp32, and rounded only where it is stored.
    """

    history: Tensor  # [slots, W - 1, C] raw inputs, oldest first; activations' dtype, any strides
    state: Tensor  # fp32 or bf16 [slots, H, V, K]; dense within a slot
    slots: Tensor  # int32 [B]
    snapshot_after: Tensor | None = None  # int32 [B]
    snapshot_slots: Tensor | None = None  # int32 [B]
    tentative: Tensor | None = None  # int32 [B]
