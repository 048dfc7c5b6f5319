"""Turns the connector on, and opens its store."""

from vllm.config import KVTransferConfig, VllmConfig
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateDtypeCalculator
from vllm.platforms import current_platform

from k3_plugin.cache.identify import (
    INDEX_KEYS_APART,
    cache_config,
    identify,
    refuse_index_keys_apart,
)
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.settings import CacheSettings, refuse_flags
from k3_plugin.cache.store import Store
from k3_plugin.checkpoint.folder import locate
from k3_plugin.errors import K3Error
from k3_plugin.serving.selection import K31, choose_model
from k3_plugin.serving.settings import Settings
from k3_vllm import logger
from k3_vllm.engine_config import expert_groups, read_numerics

CONNECTOR = "K3Connector"


def enable_connector(vllm_config: VllmConfig) -> None:
    """Runs before vLLM sizes its blocks, for `K3_CACHE_DIR` or for `--kv-transfer-config`."""
    transfer = vllm_config.kv_transfer_config
    ours = choose_model(Settings.from_environment().plugin, current_platform.device_type).ours
    if not (transfer and transfer.has_connector(CONNECTOR)):
        if CacheSettings.from_environment() is None:
            return
        if vllm_config.model_config.architecture == K31 and not ours:
            logger.warning("K3_CACHE_DIR is ignored. %s", INDEX_KEYS_APART.format("vLLM"))
            return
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
    config = cache_config(vllm_config.model_config.hf_config.to_dict())
    if not ours:
        refuse_index_keys_apart(config, "vLLM")
    _refuse_unsupported(vllm_config)
    if transfer.kv_connector == CONNECTOR:
        read_settings(vllm_config)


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


def read_settings(vllm_config: VllmConfig) -> CacheSettings:
    settings = CacheSettings.from_environment(
        vllm_config.kv_transfer_config.get_from_extra_config("dir", None)
    )
    if settings is None:
        raise K3Error(f'{CONNECTOR} needs K3_CACHE_DIR, or "dir" in kv_connector_extra_config.')
    settings.check_machines(vllm_config.parallel_config.nnodes_within_dp)
    return settings


def open_store(vllm_config: VllmConfig) -> Store:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    settings, parallel = read_settings(vllm_config), vllm_config.parallel_config
    history_dtype, state_dtype = MambaStateDtypeCalculator.kda_state_dtype(
        model.dtype, cache.mamba_cache_dtype, cache.mamba_ssm_cache_dtype
    )
    identity = identify(
        locate(model.model, model.revision, vllm_config.load_config.download_dir, model.hf_token),
        cache_config(model.hf_config.to_dict()),
        settings.folder,
        model.dtype,
        None if cache.cache_dtype == "auto" else cache.cache_dtype,
        history_dtype,
        state_dtype,
        numerics=read_numerics().key_facts(
            current_platform.device_type,
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            expert_groups(vllm_config),
        ),
    )
    ranks_here = parallel.local_world_size * max(parallel.data_parallel_size_local, 1)
    return Store(settings, identity, Metrics(logger), ranks_here)
