"""Offers the tiered cache, and puts our model in place of vLLM's where the settings say so."""

from typing import Any

from vllm import ModelRegistry
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.platforms import current_platform
from vllm.reasoning import ReasoningParserManager
from vllm.renderers.registry import RENDERER_REGISTRY
from vllm.tokenizers import TokenizerRegistry

from k3_plugin.checkpoint.foreign import refuse_kimi_gguf
from k3_plugin.hosts.configs import accept_byte_order_marks
from k3_plugin.serving.choices import choose
from k3_plugin.serving.support import ARCHITECTURES
from k3_vllm import compat, logger
from k3_vllm.engine_config import (
    KIMI_LINEAR_TOKENIZER_MODE,
    TOKENIZER_MODE,
    adapt_engine_config,
    adapt_model_config,
    chunk_for_cpu,
)
from k3_vllm.plan import CONNECTOR, read_plan
from k3_vllm.serve_args import PARSER, default_to_parsers


def register_models() -> None:
    ours = choose(current_platform.device_type).ours
    if ours:
        accept_byte_order_marks()
        _register_chat()
        compat.before_engine_config(refuse_kimi_gguf)
        if current_platform.device_type == "cpu":
            compat.raise_default_chunk(chunk_for_cpu)
            _adapt_to_our_platform()
    KVConnectorFactory.register_connector(CONNECTOR, "k3_vllm.offload.connector", CONNECTOR)
    compat.allow_expandable_segments(CONNECTOR)
    compat.send_variables_to_ray("K3_")
    for architecture in ARCHITECTURES:
        compat.hook_config(architecture, _configure, adapt_model_config if ours else None)
        if ours:
            ModelRegistry.register_model(architecture, f"k3_vllm.model:{architecture}")


def _configure(vllm_config: Any) -> None:
    from k3_vllm.offload.config import enable_connector

    plan = read_plan(vllm_config)
    plan.check(logger)
    if plan.cache:
        enable_connector(vllm_config, plan)
    if plan.ours:
        adapt_engine_config(vllm_config, plan)
    else:
        plan.announce(logger)


def _adapt_to_our_platform() -> None:
    from k3_vllm.cpu.platform import K3CpuPlatform

    if isinstance(current_platform, K3CpuPlatform):
        current_platform.adapt_host()


def _register_chat() -> None:
    TokenizerRegistry.register(TOKENIZER_MODE, "k3_vllm.tokenizer", "Loader")
    RENDERER_REGISTRY.register(TOKENIZER_MODE, "k3_vllm.renderer", "Renderer")
    TokenizerRegistry.register(KIMI_LINEAR_TOKENIZER_MODE, "k3_vllm.tokenizer", "KimiLinearLoader")
    RENDERER_REGISTRY.register(KIMI_LINEAR_TOKENIZER_MODE, "vllm.renderers.hf", "HfRenderer")
    ReasoningParserManager.register_lazy_module(PARSER, "k3_vllm.parsers", "ReasoningParser")
    compat.before_engine_args(default_to_parsers)
