"""Offers the tiered cache, and puts our model in place of vLLM's where the settings say so."""

from typing import Any

from vllm import ModelRegistry
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers import TokenizerRegistry
from vllm.tool_parsers import ToolParserManager

from k3_plugin.hosts.byte_order_mark import tolerate_in_configs
from k3_plugin.serving.selection import ARCHITECTURES, choose_model
from k3_plugin.serving.settings import Settings
from k3_vllm import compat, logger
from k3_vllm.engine_config import (
    TOKENIZER_MODE,
    adapt_engine_config,
    adapt_model_config,
    read_numerics,
)
from k3_vllm.serve_args import PARSER, default_to_parsers


def register_models(settings: Settings) -> None:
    choice = choose_model(settings.plugin, current_platform.device_type)

    def configure(vllm_config: Any) -> None:
        from k3_vllm.offload.config import enable_connector

        enable_connector(vllm_config)
        if choice.ours:
            adapt_engine_config(vllm_config)
        else:
            read_numerics().refuse_for_host_model("vLLM")
            architecture = vllm_config.model_config.architecture
            logger.info("%s: vLLM's own model and kernels serve: %s", architecture, choice.reason)

    for architecture in ARCHITECTURES:
        compat.hook_config(architecture, configure, adapt_model_config if choice.ours else None)
        if choice.ours:
            ModelRegistry.register_model(architecture, f"k3_vllm.model:{architecture}")
    if choice.ours:
        tolerate_in_configs()
        _register_chat()
    KVConnectorFactory.register_connector("K3Connector", "k3_vllm.offload.connector", "K3Connector")


def _register_chat() -> None:
    TokenizerRegistry.register(TOKENIZER_MODE, "k3_vllm.tokenizer", "Loader")
    RENDERER_REGISTRY.register(TOKENIZER_MODE, "vllm.renderers.kimi_k3", "KimiK3Renderer")
    ReasoningParserManager.register_lazy_module(PARSER, "k3_vllm.parsers", "ReasoningParser")
    ToolParserManager.register_lazy_module(PARSER, "k3_vllm.parsers", "ToolParser")
    compat.before_engine_args(default_to_parsers)
