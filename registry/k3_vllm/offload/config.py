"""Turns the connector on, and refuses the flags that it cannot work with."""

import os

from vllm.config import KVTransferConfig, VllmConfig

from k3_plugin.cache.api import PAGE_TOKENS, STOP_SECONDS
from k3_plugin.errors import K3Error
from k3_plugin.serving.cache_identity import refuse_unsupported
from k3_plugin.serving.plan import Plan
from k3_vllm.plan import CONNECTOR


def enable_connector(vllm_config: VllmConfig, plan: Plan) -> None:
    """Adds the connector if no flag names it, and sets vLLM up for it before blocks are sized."""
    transfer = vllm_config.kv_transfer_config
    if plan.host.cache_options is None:
        if transfer and transfer.kv_connector:
            raise K3Error(
                f"K3_CACHE_DIR is set, but --kv-transfer-config names {transfer.kv_connector}. "
                f"Unset the variable, or list {CONNECTOR} beside it in a MultiConnector."
            )
        transfer = KVTransferConfig(kv_connector=CONNECTOR, kv_role="kv_both")
    vllm_config.kv_transfer_config = transfer
    transfer.kv_load_failure_policy = "recompute"

    # On SIGTERM, vLLM kills its engine at once unless this is set. It waits only as long as needed.
    os.environ.setdefault("VLLM_WORKER_SHUTDOWN_TIMEOUT_SECONDS", str(2 * STOP_SECONDS))

    cache = vllm_config.cache_config
    cache.prefix_match_unit = cache.prefix_match_unit or PAGE_TOKENS
    cache.enable_mamba_shared_prefix_checkpoint = True
    refuse_unsupported(plan, _unsupported_flags(vllm_config))


def _unsupported_flags(vllm_config: VllmConfig) -> dict[str, object]:
    cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
    model, load_format = vllm_config.model_config, vllm_config.load_config.load_format
    transfer = vllm_config.kv_transfer_config
    role, kv_dtype = transfer.kv_role, cache.cache_dtype
    odd_unit = cache.prefix_match_unit % PAGE_TOKENS
    odd_blocks = cache.block_size > 128 and cache.block_size % PAGE_TOKENS
    context_ranks = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    return {
        "--no-enable-prefix-caching": not cache.enable_prefix_caching,
        f"a --prefix-match-unit that is no multiple of {PAGE_TOKENS}": odd_unit,
        f"a --block-size that is no multiple of {PAGE_TOKENS}": odd_blocks,
        f"--kv-cache-dtype {kv_dtype}": kv_dtype not in ("auto", "bfloat16", "float16"),
        f"kv_role {role}": role != "kv_both" and transfer.kv_connector == CONNECTOR,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        "--use-replayssm": cache.use_replayssm,
        "--speculative-config": vllm_config.speculative_config is not None,
        "context parallelism": context_ranks > 1,
        # With these, the checkpoint's fingerprint would not describe the weights that run.
        "--load-format dummy": load_format == "dummy",
        "--enable-lora": vllm_config.lora_config is not None,
        "--weight-transfer-config": vllm_config.weight_transfer_config is not None,
        "quantising on load": model.quantization
        and not model.model_arch_config.quantization_config,
    }
