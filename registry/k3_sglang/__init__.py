"""The entry points that SGLang calls, in each of its processes. They import little until needed."""

import logging
from importlib.metadata import distributions

from k3_plugin.hosts.versions import may_extend

TESTED_VERSIONS = "~=1.0.1"

# It has a level of its own, as `sglang.Engine` would hide the line that says which model serves.
logger = logging.getLogger("sglang.k3_plugin")
logger.setLevel(logging.INFO)


def register() -> None:
    if not _may_extend():
        return
    try:
        from k3_sglang.registration import install_hooks

        install_hooks()
    except Exception as error:
        # SGLang would log an `Exception` and carry on, with its own model in place of ours.
        raise SystemExit(
            f"k3-plugin could not extend SGLang: {error!r}. Set K3_PLUGIN=off to start without it."
        ) from error


def offer_platform() -> str | None:
    """A plugin's platform would beat SGLang's own, so ours is offered only if there is no other."""
    if not _may_extend():
        return None

    from k3_sglang.compat.hooks import another_platform_works

    return (
        None if another_platform_works(offer_platform) else "k3_sglang.cpu.platform.K3CpuPlatform"
    )


def _may_extend() -> bool:
    name = "sglang-cpu" if any(distributions(name="sglang-cpu")) else "sglang"
    return may_extend(name, TESTED_VERSIONS, logger)
