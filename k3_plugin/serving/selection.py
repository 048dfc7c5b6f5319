"""Decides whose model serves, and on which kernels."""

from logging import Logger
from typing import NamedTuple

import torch

from k3_kernels.kernel_set import KernelName, KernelSet, KernelsUnavailableError, load_kernels
from k3_plugin.errors import K3Error
from k3_plugin.model.indexer_config import ARCHITECTURE as K31
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.settings import KernelChoice, PluginMode

# These chat in XTML and see images. Kimi Linear does neither.
K3_ARCHITECTURES = ("KimiK3ForConditionalGeneration", K31)
ARCHITECTURES = (*K3_ARCHITECTURES, "KimiLinearForCausalLM")


class ModelChoice(NamedTuple):
    ours: bool
    reason: str


class KernelSelection(NamedTuple):
    kernels: KernelSet
    fallback_reason: str | None = None

    def announce(
        self, logger: Logger, architecture: str, choice: ModelChoice, numerics: Numerics
    ) -> None:
        line = (
            f"{architecture}: k3-plugin's model serves ({choice.reason}), "
            f"with kernels: {numerics.kernels(self.kernels).description}"
        )
        if numerics.int8:
            line += ", int8 projections"
        if self.fallback_reason:
            logger.warning(
                "%s. These are slow; the fast ones cannot run: %s", line, self.fallback_reason
            )
        else:
            logger.info("%s", line)


def choose_model(mode: PluginMode, device_type: str) -> ModelChoice:
    if mode != "auto":
        return ModelChoice(mode == "on", f"K3_PLUGIN={mode}")
    if device_type == "cpu":
        return ModelChoice(True, "the host's own does not run on a CPU")
    return ModelChoice(
        False, "the plugin's kernels are not yet proven on a GPU (K3_PLUGIN=on selects them)"
    )


def gpu_needed(host: str, architecture: str) -> K3Error:
    return K3Error(
        f"{host} found no GPU, and k3-plugin's CPU platform serves only "
        f"{', '.join(ARCHITECTURES)}. For {architecture}, use a GPU or {host}'s CPU build."
    )


def refuse_for_our_model(flags: list[str], host: str) -> None:
    if flags:
        raise K3Error(
            f"k3-plugin's model does not support {', '.join(flags)}. Drop that, or on a GPU set "
            f"K3_PLUGIN=off to use {host}'s own model."
        )


def choose_kernels(choice: KernelChoice, device: torch.device) -> KernelSelection:
    fastest: KernelName = "cpu" if device.type == "cpu" else "triton"
    try:
        return KernelSelection(load_kernels(fastest if choice == "auto" else choice, device))
    except KernelsUnavailableError as error:
        if choice != "auto":
            raise K3Error(f"K3_KERNELS={choice} cannot run here: {error}") from None
        return KernelSelection(load_kernels("reference", device), str(error))
    except ValueError as error:  # a bad K3_CPU_ISA
        raise K3Error(str(error)) from None
