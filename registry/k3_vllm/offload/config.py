"""Turns the connector on, and opens its store."""

from vllm.config import KVTransferConfig, VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator

from k3_plugin.cache.identify import cache_config, identify, refuse_index_keys_apart
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.settings import refuse_flags
from k3_plugin.cache.store import Store
from k3_plugin.errors import K3Error
from k3_plugin.serving.plan import Plan
from k3_vllm import logger
from k3_vllm.plan import CONNECTOR, read_plan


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

    cache = vllm_config.cache_config
    cache.prefix_match_unit = cache.prefix_match_unit or PAGE_TOKENS
    cache.enable_mamba_shared_prefix_checkpoint = True
    config = cache_config(plan.model.raw_config)
    if not plan.ours:
        refuse_index_keys_apart(config, "vLLM")
    _refuse_unsupported(vllm_config)


def _refuse_unsupported(vllm_config: VllmConfig) -> None:
    cache, parallel = vllm_config.cache_config, vllm_config.parallel_config
    model, load_format = vllm_config.model_config, vllm_config.load_config.load_format
    transfer = vllm_config.kv_transfer_config
    role = transfer.kv_role
    asked = {
        "--no-enable-prefix-caching": not cache.enable_prefix_caching,
        f"a --prefix-match-unit that is no multiple of {PAGE_TOKENS}": cache.prefix_match_unit
        % PAGE_TOKENS,
        f"a --block-size that is no multiple of {PAGE_TOKENS}": (
            cache.block_size > 128 and cache.block_size % PAGE_TOKENS
        ),
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype
        not in ("auto", "bfloat16", "float16"),
        f"kv_role {role}": role != "kv_both" and transfer.kv_connector == CONNECTOR,
        "--kv-offloading-size": cache.kv_offloading_size is not None,
        "--use-replayssm": cache.use_replayssm,
        "--speculative-config": vllm_config.speculative_config is not None,
        "context parallelism": parallel.decode_context_parallel_size
        * parallel.prefill_context_parallel_size
        > 1,
        # With these, the checkpoint's fingerprint would not describe the weights that run.
        "--load-format dummy": load_format == "dummy",
        "--enable-lora": vllm_config.lora_config is not None,
        "--weight-transfer-config": vllm_config.weight_transfer_config is not None,
        "quantising on load": model.quantization
        and not model.model_arch_config.quantization_config,
    }
    refuse_flags(asked)


def open_store(vllm_config: VllmConfig) -> Store:
    plan, cache = read_plan(vllm_config), vllm_config.cache_config
    assert plan.cache, "the connector is named, so the plan has a cache"
    history_dtype, state_dtype = MambaStateDtypeCalculator.kda_state_dtype(
        plan.host.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )
    identity = identify(
        plan.model.folder,
        cache_config(plan.model.raw_config),
        plan.cache.folder,
        plan.host.dtype,
        None if cache.cache_dtype == "auto" else cache.cache_dtype,
        history_dtype,
        state_dtype,
        numerics=plan.key_facts,
    )
    return Store(plan.cache, identity, Metrics(logger), plan.host.ranks_here)
