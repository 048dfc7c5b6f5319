"""Applies the gated activation of a feed-forward layer to `gate` and `up`, both [T, D].

    return cap(gate) ⊙ sigmoid(gate) ⊙ cap(up)         where cap(x) = c · tanh(x / c)

With both caps this is SiTU; with neither, SwiGLU.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Activation:
    gate_cap: float | None = None
    up_cap: float | None = None
