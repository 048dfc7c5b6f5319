"""The options that change the model's numbers, and so also the cache's keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from k3_kernels.cpu_options import deterministic, integer_experts
from k3_kernels.cpu_runtime import invariant_isa
from k3_kernels.kernel_set import KernelSet, KernelsUnavailableError
from k3_plugin.checkpoint.layout import TensorSlice
from k3_plugin.checkpoint.rounded import Projections, rounded_bytes
from k3_plugin.errors import K3Error
from k3_plugin.model.parallel import Collectives


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float32):
        name = str(dtype).removeprefix("torch.")
        raise K3Error(f"The model cannot run in {name}. Pass --dtype bfloat16 or --dtype float32.")


@dataclass(frozen=True)
class Numerics:
    projections: Projections = "exact"
    deterministic: bool = False  # each host has its own switch for this
    bf16_state: bool = False  # and a flag for the dtype of each cache
    fp8_pages: bool = False

    @property
    def rounds_weights(self) -> bool:
        return self.projections != "exact"

    def page_dtype(self, activations: torch.dtype) -> torch.dtype:
        return torch.float8_e4m3fn if self.fp8_pages else activations

    @property
    def state_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.bf16_state else torch.float32

    def describe(self) -> str:
        """Lists the roundings that are on, each after a comma."""
        caches = ", fp8 pages" * self.fp8_pages + ", bf16 state" * self.bf16_state
        return f", {self.projections} projections" * self.rounds_weights + caches

    def check_device(self, device_type: str) -> None:
        if device_type != "cpu" and (self.rounds_weights or self.deterministic):
            option = self._setting if self.rounds_weights else "the deterministic mode"
            raise K3Error(f"k3-plugin has {option} only on a CPU. Turn it off.")

    def check_combination(self) -> None:
        if self.deterministic and self.bf16_state:
            raise K3Error(
                "The deterministic mode cannot be combined with a bf16 KDA state. That is rounded "
                "after each step, so its bits depend on where a sequence is cut into steps. Drop "
                "--mamba-ssm-cache-dtype (vLLM) or --mamba-ssm-dtype (SGLang)."
            )

    def refuse_for_host_model(self, host: str) -> None:
        if self.rounds_weights:
            raise K3Error(f"{self._setting} is for k3-plugin's model, but {host}'s own serves.")

    @property
    def _setting(self) -> str:
        return f"K3_PROJECTIONS={self.projections}"

    def rounded_bytes(self, name: str, taken: TensorSlice) -> int:
        """Counts the bytes of a tensor once it is rounded: none, if it stays as stored."""
        return rounded_bytes(self.projections, name, taken)

    def kernels(self, chosen: KernelSet) -> KernelSet:
        try:
            chosen = integer_experts(chosen) if self.projections == "int4" else chosen
            return deterministic(chosen) if self.deterministic else chosen
        except KernelsUnavailableError as error:
            raise K3Error(str(error)) from None

    def collectives(self, host: Collectives, ranks: int) -> Collectives:
        """Adds in rank order in the deterministic mode. The host's order depends on the batch."""
        if not self.deterministic or ranks < 3 or host.shared:
            return host

        def add_in_rank_order(x: Tensor) -> Tensor:
            total, *others = host.gather_columns(x).float().chunk(ranks, dim=1)
            return sum(others, total).to(x.dtype)

        return Collectives(add_in_rank_order, host.gather_columns)

    def key_facts(self, device_type: str = "cpu", *layout: int) -> dict[str, Any]:
        """Lists what the cache's keys must add. Equal bits need the same CPU and rank layout."""
        facts: dict[str, Any] = {"projections": self.projections} if self.rounds_weights else {}
        if self.deterministic and device_type == "cpu":
            facts["deterministic"] = [invariant_isa(), *layout]
        return facts
