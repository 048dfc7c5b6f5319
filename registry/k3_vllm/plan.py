"""Builds the start-up plan from vLLM's configuration."""

from dataclasses import replace
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, VllmConfig
from vllm.platforms import current_platform

from k3_plugin.serving.plan import HostFacts, Plan, StoredModel, make_plan

CONNECTOR = "K3Connector"
FP8_NAMES = ("fp8", "fp8_e4m3")  # the values of --kv-cache-dtype for plain e4m3


def read_plan(vllm_config: VllmConfig) -> Plan:
    parallel = vllm_config.parallel_config
    host = HostFacts(
        name="vLLM",
        device_type=current_platform.device_type,
        dtype=vllm_config.model_config.dtype,
        deterministic=envs.VLLM_BATCH_INVARIANT,
        bf16_state=vllm_config.cache_config.mamba_ssm_cache_dtype == "bfloat16",
        fp8_pages=vllm_config.cache_config.cache_dtype in FP8_NAMES,
        tensor_ranks=parallel.tensor_parallel_size,
        stages=parallel.pipeline_parallel_size,
        expert_groups=parallel.tensor_parallel_size if parallel.enable_expert_parallel else 1,
        machines=parallel.nnodes_within_dp,
        ranks_here=parallel.local_world_size * max(parallel.data_parallel_size_local, 1),
        cache_options=_connector_options(vllm_config.kv_transfer_config),
    )
    model = stored_model(vllm_config.model_config, vllm_config.load_config.download_dir)
    return make_plan(host, model)


def stored_model(model_config: ModelConfig, download_dir: str | None = None) -> StoredModel:
    """Takes vLLM's copy of the config, so that `--hf-overrides` applies."""
    name, raw = model_config.model, model_config.hf_config.to_dict()
    return StoredModel(name, raw, model_config.revision, download_dir, model_config.hf_token)


def loaded_model(model_config: ModelConfig, vllm_config: VllmConfig) -> StoredModel:
    """Says where a worker's weights came from, which may be ModelScope or an object store."""
    from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope

    model = stored_model(model_config, vllm_config.load_config.download_dir)
    if url := model_config.model_weights:
        return replace(model, weights_url=url) if "://" in url else replace(model, name=url)
    files = ["*.json", "*.safetensors"]
    folder = maybe_download_from_modelscope(
        model.name, model.revision, model.download_dir, allow_patterns=files
    )
    return replace(model, name=folder or model.name)


def _connector_options(transfer: Any) -> dict[str, Any] | None:
    """Finds our connector's extra config, at the top or inside a `MultiConnector`."""
    if transfer is None:
        return None
    for entry in [vars(transfer), *transfer.get_from_extra_config("connectors", [])]:
        if entry.get("kv_connector") == CONNECTOR:
            return entry.get("kv_connector_extra_config") or {}
    return None
