"""The options that change the model's numbers, and so also the cache's keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from k3_kernels.cpu_options import deterministic
from k3_kernels.cpu_runtime import invariant_isa
from k3_kernels.kernel_set import KernelSet, KernelsUnavailableError
from k3_plugin.checkpoint.layout import TensorSlice
from k3_plugin.errors import K3Error
from k3_plugin.model.parallel import Collectives
from k3_plugin.system.machine import available_bytes


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float32):
        name = str(dtype).removeprefix("torch.")
        raise K3Error(f"The model cannot run in {name}. Pass --dtype bfloat16 or --dtype float32.")


@dataclass(frozen=True)
class Numerics:
    int8: bool = False
    deterministic: bool = False  # each host has its own switch for this

    def check_device(self, device_type: str) -> None:
        if device_type != "cpu" and (self.int8 or self.deterministic):
            option = "K3_PROJECTIONS=int8" if self.int8 else "the deterministic mode"
            raise K3Error(f"k3-plugin has {option} only on a CPU. Turn it off.")

    def refuse_for_host_model(self, host: str) -> None:
        if self.int8:
            raise K3Error(f"K3_PROJECTIONS=int8 is for k3-plugin's model, but {host}'s own serves.")

    def check_memory(self, parts: dict[str, TensorSlice]) -> None:
        """Refuses int8 if it does not fit. Unlike mapped weights, it cannot be paged out."""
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
        """Adds in rank order in the deterministic mode. The host's order depends on the batch."""
        if not self.deterministic or ranks < 3:
            return host

        def add_in_rank_order(x: Tensor) -> Tensor:
            total, *others = host.gather_columns(x).float().chunk(ranks, dim=1)
            return sum(others, total).to(x.dtype)

        return Collectives(add_in_rank_order, host.gather_columns)

    def key_facts(self, device_type: str = "cpu", *layout: int) -> dict[str, Any]:
        """Lists what the cache's keys must add. Equal bits need the same CPU and rank layout."""
        facts: dict[str, Any] = {"projections": "int8"} if self.int8 else {}
        if self.deterministic and device_type == "cpu":
            facts["deterministic"] = [invariant_isa(), *layout]
        return facts
