"""Offers the tiered cache, and puts our model in place of vLLM's where the settings say so."""

from typing import Any

from vllm import ModelRegistry
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform

from k3_plugin.byte_order_mark import tolerate_in_configs
from k3_plugin.selection import ARCHITECTURES, choose_model
from k3_plugin.settings import Settings
from k3_vllm import compat, logger
from k3_vllm.engine_config import adapt_engine_config, adapt_model_config


def register_models(settings: Settings) -> None:
    choice = choose_model(settings.plugin, current_platform.device_type)

    def configure(vllm_config: Any) -> None:
        from k3_vllm.offload.config import enable_connector

        enable_connector(vllm_config)
        if choice.ours:
            adapt_engine_config(vllm_config)
        else:
            architecture = vllm_config.model_config.architecture
            logger.info("%s: vLLM's own model and kernels serve: %s", architecture, choice.reason)

    for architecture in ARCHITECTURES:
        compat.hook_config(architecture, configure, adapt_model_config if choice.ours else None)
        if choice.ours:
            ModelRegistry.register_model(architecture, f"k3_vllm.model:{architecture}")
    if choice.ours:
        tolerate_in_configs()
    KVConnectorFactory.register_connector("K3Connector", "k3_vllm.offload.connector", "K3Connector")
