"""Turns the connector on, and refuses the flags that it cannot work with."""

import os
from dataclasses import asdict, replace
from typing import Any

from vllm.config import KVTransferConfig, VllmConfig

from k3_plugin.cache.api import PAGE_TOKENS, STOP_SECONDS
from k3_plugin.serving.cache_identity import refuse_unsupported
from k3_plugin.serving.plan import Plan
from k3_vllm import logger
from k3_vllm.plan import CONNECTOR

_SEVERAL = "MultiConnector"
_OURS = {"kv_connector": CONNECTOR, "kv_role": "kv_both"}


def enable_connector(vllm_config: VllmConfig, plan: Plan) -> None:
    """Adds the connector if no flag names it, and sets vLLM up for it before blocks are sized."""
    if plan.host.cache_options is None:
        vllm_config.kv_transfer_config = _with_connector(vllm_config.kv_transfer_config)
    transfer = vllm_config.kv_transfer_config
    if transfer.kv_connector == _SEVERAL and transfer.kv_load_failure_policy == "fail":
        logger.warning("With the tiered cache on, any connector's failed load is recomputed")
    transfer.kv_load_failure_policy = "recompute"

    # On SIGTERM, vLLM kills its engine at once unless this is set. It waits only as long as needed.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(2 * STOP_SECONDS))

    cache = vllm_config.cache_config
    if plan.ours or not _draft_has_window(vllm_config.speculative_config):
        cache.prefix_match_unit = cache.prefix_match_unit or PAGE_TOKENS
    else:
        logger.warning("With a sliding-window draft, vLLM resumes prompts only at a block's end")
    cache.enable_mamba_shared_prefix_checkpoint = True
    refuse_unsupported(plan, _unsupported_flags(vllm_config))


def _with_connector(given: KVTransferConfig | None) -> KVTransferConfig:
    """Puts ours after any other connector, so that a prefill machine's transfer is preferred."""
    if not given or not given.kv_connector:
        return KVTransferConfig(**_OURS)
    extra = given.kv_connector_extra_config
    if given.kv_connector == _SEVERAL:
        extra = extra | {"connectors": [*extra.get("connectors", ()), _OURS]}
    else:  # vLLM hands its engine's id down, and refuses a second
        theirs = {name: value for name, value in asdict(given).items() if name != "engine_id"}
        extra = {"connectors": [theirs, _OURS]}
    changes = {"kv_connector_extra_config": extra, "kv_connector_module_path": None}
    return replace(given, kv_connector=_SEVERAL, **changes)


def _draft_has_window(speculation: Any) -> bool:
    if not speculation or not speculation.speculator_config.projects_context_kv:
        return False
    draft = speculation.draft_model_config.hf_text_config
    options, kinds = getattr(draft, "dflash_config", None), getattr(draft, "layer_types", None)
    return bool((options or {}).get("use_swa")) or "sliding_attention" in (kinds or ())


def _unsupported_flags(vllm_config: VllmConfig) -> dict[str, object]:
    cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
    model, load_format = vllm_config.model_config, vllm_config.load_config.load_format
    transfer = vllm_config.kv_transfer_config
    role = transfer.kv_role
    odd_unit = (cache.prefix_match_unit or 0) % PAGE_TOKENS
    odd_blocks = cache.block_size > 128 and cache.block_size % PAGE_TOKENS
    return {
        "--no-enable-prefix-caching": not cache.enable_prefix_caching,
        f"a --prefix-match-unit that is no multiple of {PAGE_TOKENS}": odd_unit,
        f"a --block-size that is no multiple of {PAGE_TOKENS}": odd_blocks,
        "--kv-cache-dtype-skip-layers": cache.kv_cache_dtype_skip_layers,
        f"kv_role {role}": role != "kv_both" and transfer.kv_connector == CONNECTOR,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        "HiSparse": vllm_config.attention_config.hisparse_config is not None,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        # With these, the checkpoint's fingerprint would not describe the weights that run.
        "--load-format dummy": load_format == "dummy",
        "--enable-lora": vllm_config.lora_config is not None,
        "--weight-transfer-config": vllm_config.weight_transfer_config is not None,
        "quantising on load": model.quantization
        and not model.model_arch_config.quantization_config,
    }
