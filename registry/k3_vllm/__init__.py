"""The entry points that vLLM calls, in each of its processes. They import little until needed."""

import logging

from k3_plugin.hosts.versions import attaching, may_extend

TESTED_VERSIONS = "~=0.35.0"

# Under vLLM's name, so that its handlers and levels apply.
logger = logging.getLogger("vllm.k3_plugin")


def register() -> None:
    if may_extend("vllm", TESTED_VERSIONS, logger):
        with attaching("vLLM", logger):
            from k3_vllm.registration import register_models

            register_models()


def offer_platform() -> str | None:
    """Offers our CPU platform only if there is no other, as a plugin's beats vLLM's own."""
    if may_extend("vllm", TESTED_VERSIONS, logger):
        with attaching("vLLM", logger):
            from k3_vllm.compat import another_platform_works

            if not another_platform_works(offer_platform):
                return "k3_vllm.cpu.platform.K3CpuPlatform"
    return None
