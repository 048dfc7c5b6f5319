"""The environment variables, which mean the same in every host."""

import os
from dataclasses import dataclass
from typing import Literal, cast, get_args

from k3_plugin.errors import K3Error

PluginMode = Literal["auto", "on", "off"]
KernelChoice = Literal["auto", "reference", "cpu", "triton"]
Projections = Literal["exact", "int8", "int4"]


@dataclass(frozen=True)
class Settings:
    plugin: PluginMode = "auto"
    kernels: KernelChoice = "auto"
    projections: Projections = "exact"
    rounded_dir: str = ""  # a folder, "off", or nothing for the default

    @property
    def rounds_into_memory(self) -> bool:
        return self.rounded_dir.lower() == "off"

    @classmethod
    def from_environment(cls) -> "Settings":
        return cls(
            plugin=cast(PluginMode, _choice("K3_PLUGIN", get_args(PluginMode))),
            kernels=cast(KernelChoice, _choice("K3_KERNELS", get_args(KernelChoice))),
            projections=cast(Projections, _choice("K3_PROJECTIONS", get_args(Projections))),
            rounded_dir=_text("K3_ROUNDED_DIR"),
        )


def plugin_mode() -> str:
    """Returns `K3_PLUGIN` unchecked, so that `off` works whatever the other variables hold."""
    return _text("K3_PLUGIN").lower()


def is_set(variable: str) -> bool:
    return bool(_text(variable))


def _text(variable: str) -> str:
    return os.environ.get(variable, "").strip()


def _choice(variable: str, choices: tuple[str, ...]) -> str:
    value = _text(variable).lower() or choices[0]
    if value not in choices:
        raise K3Error(
            f"{variable}={_text(variable)!r} is not valid. Use one of: {', '.join(choices)}."
        )
    return value
