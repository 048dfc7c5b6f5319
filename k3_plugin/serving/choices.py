"""The part of the start-up plan that needs no checkpoint: whose model, kernels and numerics."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from k3_kernels.kernel_set import KernelName, KernelSet, KernelsUnavailableError, load_kernels
from k3_plugin.errors import K3Error
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.settings import KernelChoice, Settings


class KernelSelection(NamedTuple):
    kernels: KernelSet
    fallback_reason: str | None = None  # why the fast kernels cannot run


@dataclass(frozen=True)
class Choices:
    settings: Settings
    device_type: str
    numerics: Numerics
    ours: bool  # whether our model class serves, and not the host's
    reason: str

    @cached_property
    def selection(self) -> KernelSelection:
        """Loads the kernels for these numerics. Only a process that asks for them imports them."""
        self.numerics.check_device(self.device_type)
        kernels, fallback = choose_kernels(self.settings.kernels, torch.device(self.device_type))
        return KernelSelection(self.numerics.kernels(kernels), fallback)

    def describe_kernels(self) -> str:
        return self.selection.kernels.description + self.numerics.describe()


def choose(
    device_type: str, deterministic: bool = False, settings: Settings | None = None
) -> Choices:
    """Decides by the `K3_*` variables. `deterministic` comes from the host's own switch."""
    settings = settings or Settings.from_environment()
    if settings.plugin != "auto":
        ours, reason = settings.plugin == "on", f"K3_PLUGIN={settings.plugin}"
    elif ours := device_type == "cpu":
        reason = "the host's own does not run on a CPU"
    else:
        reason = "the plugin's kernels are not yet proven on a GPU (K3_PLUGIN=on selects them)"
    numerics = Numerics(settings.projections, deterministic)
    return Choices(settings, device_type, numerics, ours, reason)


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
