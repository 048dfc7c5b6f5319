"""The entry points that SGLang calls, in each of its processes. They import little until needed."""

import logging
from importlib.metadata import distributions

from k3_plugin.hosts.versions import attaching, may_extend

TESTED_VERSIONS = "~=1.0.1"

# It has a level of its own, as `sglang.Engine` would hide the line that says which model serves.
logger = logging.getLogger("sglang.k3_plugin")
logger.setLevel(logging.INFO)


def register() -> None:
    if _may_extend():
        with attaching("SGLang", logger):
            from k3_sglang.registration import install_hooks

            install_hooks()


def offer_platform() -> str | None:
    """Offers our CPU platform only if there is no other, as a plugin's beats SGLang's own."""
    if _may_extend():
        with attaching("SGLang", logger):
            from k3_sglang.compat.hooks import another_platform_works

            if not another_platform_works(offer_platform):
                return "k3_sglang.cpu.platform.K3CpuPlatform"
    return None


def _may_extend() -> bool:
    name = "sglang-cpu" if any(distributions(name="sglang-cpu")) else "sglang"
    return may_extend(name, TESTED_VERSIONS, logger)
