"""The start-up plan: whose model serves, on which kernels, with which numerics and cache, and why.

It follows from the environment, the checkpoint and the host's facts alone, so every process of a
server builds the same one. The adapters only read it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from logging import Logger
from pathlib import Path
from typing import Any

import torch

from k3_plugin.cache.settings import CacheSettings
from k3_plugin.checkpoint.folder import locate
from k3_plugin.checkpoint.index import forget_index
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Placement, check_degrees
from k3_plugin.serving.choices import Choices, choose
from k3_plugin.serving.memory import count_weights
from k3_plugin.serving.numerics import check_dtype


@dataclass(frozen=True)
class HostFacts:
    """What a host's flags say, in words that both hosts share."""

    name: str
    device_type: str
    dtype: torch.dtype
    deterministic: bool = False
    bf16_state: bool = False
    fp8_pages: bool = False
    tensor_ranks: int = 1
    stages: int = 1
    expert_groups: int = 1
    machines: int = 1
    ranks_here: int = 1  # those that share this machine's cores and memory
    cache_options: Mapping[str, Any] | None = None  # set if a flag names our connector or backend


@dataclass(frozen=True)
class StoredModel:
    """The checkpoint that a host was given. Nothing is downloaded until `folder` is read."""

    name: str
    raw_config: Mapping[str, Any]  # config.json, after the host's overrides
    revision: str | None = None
    download_dir: str | None = None
    token: str | bool | None = None
    weights_url: str | None = None  # an object store; `name` is then a folder of the other files

    @property
    def architecture(self) -> str | None:
        return next(iter(self.raw_config.get("architectures") or ()), None)

    @cached_property
    def folder(self) -> Path:
        return locate(self.name, self.revision, self.download_dir, self.token)

    @cached_property
    def config(self) -> K3Config:
        return K3Config.from_dict(self.raw_config)

    def check_weights(self) -> None:
        Checkpoint(self.folder, self.config)
        forget_index()


@dataclass(frozen=True)
class Plan(Choices):
    host: HostFacts
    model: StoredModel
    cache: CacheSettings | None

    def check(self, logger: Logger) -> None:
        """Refuses what the ranks would fail on. Only the first process's errors reach a caller."""
        host = self.host
        if not self.ours:
            self.numerics.refuse_for_host_model(host.name)
            return
        self.numerics.check_device(self.device_type)
        self.numerics.check_combination()
        check_dtype(host.dtype)
        check_degrees(self.model.config, host.tensor_ranks, host.expert_groups, host.stages)
        if self.device_type == "cpu":  # elsewhere this would open the GPU in the wrong process
            self.describe_kernels()

    def announce(self, logger: Logger) -> None:
        """Logs the line that says whose model serves."""
        name = self.model.architecture
        if not self.ours:
            line = "%s: %s's own model and kernels serve: %s"
            logger.info(line, name, self.host.name, self.reason)
            return
        line = f"{name}: k3-plugin's model serves ({self.reason}), with kernels: "
        line += self.describe_kernels()
        if fallback := self.selection.fallback_reason:
            logger.warning("%s. These are slow; the fast ones cannot run: %s", line, fallback)
        else:
            logger.info("%s", line)
        if formats := self.model.config.quantization.describe():
            rounds = self.numerics.projections == "int4"
            logger.info("%s%s", formats, " K3_PROJECTIONS=int4 rounds some to 8 bits." * rounds)

    @property
    def key_facts(self) -> dict[str, Any]:
        """The numerics, as the tiered cache's keys record them."""
        layout = (self.host.tensor_ranks, self.host.stages, self.host.expert_groups)
        return self.numerics.key_facts(self.device_type, *layout)


def make_plan(host: HostFacts, model: StoredModel) -> Plan:
    choices = choose(host.device_type, host.deterministic)
    numerics = replace(choices.numerics, bf16_state=host.bf16_state, fp8_pages=host.fp8_pages)
    choices = replace(choices, numerics=numerics)
    named = host.cache_options is not None
    cache = CacheSettings.from_environment((host.cache_options or {}).get("dir"))
    if named and not cache:
        raise K3Error('The tiered cache needs K3_CACHE_DIR, or "dir" in its extra config.')
    if cache and choices.ours and host.device_type == "cpu":
        whole = Placement(range(model.config.num_layers))
        dense = count_weights(model.config, whole, numerics).dense
        cache = replace(cache, weight_bytes=dense // host.machines)
    return Plan(**vars(choices), host=host, model=model, cache=cache)
