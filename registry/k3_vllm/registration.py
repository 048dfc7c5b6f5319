"""Puts our model in place of vLLM's own, where the settings say so."""

from typing import Any

from vllm import ModelRegistry
from vllm.platforms import current_platform

from k3_plugin.byte_order_mark import tolerate_in_configs
from k3_plugin.selection import ARCHITECTURES, choose_model
from k3_plugin.settings import Settings
from k3_vllm import compat, logger
from k3_vllm.engine_config import adapt_engine_config, adapt_model_config


def register_models(settings: Settings) -> None:
    choice = choose_model(settings.plugin, current_platform.device_type)

    def announce_host(vllm_config: Any) -> None:
        architecture = vllm_config.model_config.architecture
        logger.info("%s: vLLM's own model and kernels serve: %s", architecture, choice.reason)

    for architecture in ARCHITECTURES:
        if choice.ours:
            ModelRegistry.register_model(architecture, f"k3_vllm.model:{architecture}")
            compat.hook_config(
                architecture, adapt_engine_config, replace_model_hook=adapt_model_config
            )
        else:
            compat.hook_config(architecture, announce_host)
    if choice.ours:
        tolerate_in_configs()
