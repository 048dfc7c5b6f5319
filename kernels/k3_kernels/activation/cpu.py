from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.cpu_runtime import FLOATS, launch, require
from k3_kernels.library import library_op


def activate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    require("gate", gate, [None, None], FLOATS)
    require("up", up, gate.shape, [gate.dtype])
    out = gate.new_empty(gate.shape)
    _activate(out, gate, up, *caps(activation))
    return out


def caps(activation: Activation) -> tuple[float, float]:
    """Returns the two caps for the C++ library, which reads 0 as no cap."""
    return activation.gate_cap or 0.0, activation.up_cap or 0.0


@library_op("cpu_activate", mutates=("out",))
def _activate(out: Tensor, gate: Tensor, up: Tensor, gate_cap: float, up_cap: float) -> None:
    launch("activate", out, gate, up, gate_cap, up_cap)
