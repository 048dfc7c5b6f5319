"""What the operator asks for."""

from dataclasses import dataclass

# The rest of a rank's memory is left for activations, graphs and the host itself.
USABLE_SHARE = 0.9


@dataclass(frozen=True)
class Deployment:
    memory: int  # of one rank
    context: int
    concurrency: int
    tp: int = 1
    pp: int = 1
    ep: bool = False
    nodes: int = 1

    @property
    def usable(self) -> int:
        return int(self.memory * USABLE_SHARE)
