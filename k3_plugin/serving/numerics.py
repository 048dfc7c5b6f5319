"""The two options that change the numbers, and so also the cache's keys."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from k3_kernels.cpu_options import deterministic
from k3_kernels.cpu_runtime import invariant_isa
from k3_kernels.kernel_set import KernelSet, KernelsUnavailableError
from k3_plugin.checkpoint.layout import TensorSlice
from k3_plugin.errors import K3Error
from k3_plugin.model.parallel import Collectives
from k3_plugin.serving.settings import Settings
from k3_plugin.system.machine import available_bytes


@dataclass(frozen=True)
class Numerics:
    int8: bool = False
    deterministic: bool = False  # each host has its own switch for this

    @classmethod
    def from_environment(cls, deterministic: bool = False) -> "Numerics":
        return cls(Settings.from_environment().projections == "int8", deterministic)

    def check_device(self, device_type: str) -> None:
        if device_type != "cpu" and (self.int8 or self.deterministic):
            option = "K3_PROJECTIONS=int8" if self.int8 else "the deterministic mode"
            raise K3Error(f"k3-plugin has {option} only on a CPU. Turn it off.")

    def refuse_for_host_model(self, host: str) -> None:
        if self.int8:
            raise K3Error(f"K3_PROJECTIONS=int8 is for k3-plugin's model, but {host}'s own serves.")

    def check_memory(self, parts: dict[str, TensorSlice]) -> None:
        """Rounded weights are private memory, which the system cannot page back to the shards."""
        if not self.int8:
            return
        needed = sum(
            part.held
            for name, part in parts.items()
            if name.endswith("proj.weight") and not part.packed
        )
        if needed > (available := available_bytes()):
            raise K3Error(
                f"K3_PROJECTIONS=int8 needs {needed / 2**30:.1f} GiB of memory for this rank, and "
                f"{available / 2**30:.1f} GiB is available. Unset it: exact weights are mapped."
            )

    def kernels(self, chosen: KernelSet) -> KernelSet:
        try:
            return deterministic(chosen) if self.deterministic else chosen
        except KernelsUnavailableError as error:
            raise K3Error(str(error)) from None

    def collectives(self, host: Collectives, ranks: int) -> Collectives:
        """A ring adds in an order that depends on a value's place in the batch."""
        if not self.deterministic or ranks < 3:
            return host

        def add_in_rank_order(x: Tensor) -> Tensor:
            total, *others = host.gather_columns(x).float().chunk(ranks, dim=1)
            return sum(others, total).to(x.dtype)

        return Collectives(add_in_rank_order, host.gather_columns)

    def key_facts(self, device_type: str = "cpu", *layout: int) -> dict[str, Any]:
        """Empty by default. Equal bits need the same instructions and the same parallel layout."""
        facts: dict[str, Any] = {"projections": "int8"} if self.int8 else {}
        if self.deterministic and device_type == "cpu":
            facts["deterministic"] = [invariant_isa(), *layout]
        return facts
