"""cap(gate) ⊙ sigmoid(gate) ⊙ cap(up), on [T, D] inputs, where cap(x) = c · tanh(x / c).

With both caps this is SiTU; with neither, SwiGLU.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Activation:
    gate_cap: float | None = None
    up_cap: float | None = None
