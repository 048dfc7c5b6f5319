"""The entry points that vLLM calls, in each of its processes. They import little until needed."""

import logging

from k3_plugin.hosts.versions import may_extend
from k3_plugin.serving.settings import Settings

TESTED_VERSIONS = "~=0.35.0"

# Under vLLM's name, so that its handlers and levels apply.
logger = logging.getLogger("vllm.k3_plugin")


def register() -> None:
    if may_extend("vllm", TESTED_VERSIONS, logger):
        settings = Settings.from_environment()

        from k3_vllm.registration import register_models

        register_models(settings)


def offer_platform() -> str | None:
    """A plugin's platform would beat vLLM's own, so ours is offered only if there is no other."""
    if not may_extend("vllm", TESTED_VERSIONS, logger):
        return None

    from k3_vllm.compat import another_platform_works

    return None if another_platform_works(offer_platform) else "k3_vllm.cpu.platform.K3CpuPlatform"
