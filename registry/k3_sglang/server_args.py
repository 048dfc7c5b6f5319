"""Checks and completes SGLang's arguments for our model, before any other process starts."""

import math
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs

from k3_plugin.checkpoint.folder import lacks_tokenizer
from k3_plugin.errors import K3Error
from k3_plugin.serving.memory import prefill_chunk
from k3_plugin.serving.plan import Plan, StoredModel
from k3_plugin.serving.support import K3_ARCHITECTURES, refuse_for_our_model
from k3_plugin.serving.vision import vision_problem
from k3_plugin.system.machine import CPU_STEP_SECONDS, available_bytes
from k3_sglang import logger
from k3_sglang.model_config import overrides_for_host
from k3_sglang.speculation.config import speculation_defaults, unsupported_with_speculation
from k3_sglang.speculation.dspark import dspark_defaults, uses_dspark

BACKEND = "k3_plugin"
PARSER = "kimi_k3"

# Hits land on SGLang's snapshot grid of 64 tokens, so smaller pages only make tables longer.
PAGE_SIZE = 64
# Each running request has a row of logits, and a row of a million token slots.
CPU_RUNNING_REQUESTS = 256

_HOSTS_STEP_SECONDS = 300
_HOSTS_CHUNK = 4096


def adapt_server_args(server_args: Any, plan: Plan) -> None:
    args, dtype = resolving_view(server_args), str(plan.host.dtype).removeprefix("torch.")
    _refuse_unsupported(args, dtype, plan.device_type)
    defaults = _defaults(args, plan.model) | speculation_defaults(args)
    if plan.device_type == "cpu":
        defaults |= _cpu_defaults(args) | _chunk_for_cpu(args, plan)
    if uses_dspark(args):
        defaults |= dspark_defaults(args, plan)
    plan.model.check_weights()
    declare_resolution(server_args, "k3-plugin", attention_backend=BACKEND, dtype=dtype, **defaults)


def _defaults(args: Any, model: StoredModel) -> dict[str, Any]:
    defaults: dict[str, Any] = {
        "json_model_override_args": overrides_for_host(args, model),
        "disable_prefill_cuda_graph": True,
    }
    if args.page_size is None and args.mamba_radix_cache_strategy != "no_buffer":
        chunk = max(args.chunked_prefill_size or 0, 0)
        defaults["page_size"] = math.gcd(PAGE_SIZE, chunk, args.mamba_track_interval or 0)
    tokenizer = args.tokenizer_path or args.model_path
    chats = not (args.skip_tokenizer_init or lacks_tokenizer(tokenizer))
    if not (chats or args.skip_tokenizer_init):
        logger.info("%s has no tokenizer, so prompts must be token ids", tokenizer)
        defaults["skip_tokenizer_init"] = True
    if model.architecture in K3_ARCHITECTURES:
        defaults |= _k3_defaults(args, model, chats)
    return defaults


def _k3_defaults(args: Any, model: StoredModel, chats: bool) -> dict[str, Any]:
    parsers = ("reasoning_parser", "tool_call_parser") if chats else ()
    defaults: dict[str, Any] = {name: PARSER for name in parsers if getattr(args, name) is None}
    if not args.language_model_only and (reason := vision_problem(model.folder, model.raw_config)):
        logger.info("Images are not served. %s", reason)
        defaults["language_model_only"] = True
    return defaults


def _cpu_defaults(args: Any) -> dict[str, Any]:
    if args.enable_memory_saver:
        raise K3Error("--enable-memory-saver frees a GPU's memory, and there is no GPU. Drop it.")
    defaults: dict[str, Any] = {"disable_decode_cuda_graph": True, "sleep_on_idle": True}
    # It warms nothing that lasts, and its image would read nearly every expert from disk.
    defaults["skip_server_warmup"] = True
    if args.watchdog_timeout == _HOSTS_STEP_SECONDS:
        defaults["watchdog_timeout"] = CPU_STEP_SECONDS
    # With no radix cache, SGLang would set aside a state for each, whatever the memory.
    if args.max_running_requests is None and not args.disable_radix_cache:
        defaults["max_running_requests"] = CPU_RUNNING_REQUESTS
    return defaults


def _chunk_for_cpu(args: Any, plan: Plan) -> dict[str, Any]:
    host = plan.host
    # Each machine would choose a size of its own, and all ranks must schedule alike.
    if args.chunked_prefill_size is not None or host.machines > 1:
        return {}
    config, memory = plan.model.config, available_bytes()
    chunk = prefill_chunk(config, plan.numerics, host.dtype, memory, host.ranks_here)
    return {"chunked_prefill_size": chunk} if chunk > _HOSTS_CHUNK else {}


def _refuse_unsupported(args: Any, dtype: str, device_type: str) -> None:
    backends = (None, BACKEND)
    honoured = {
        "attention_backend": backends,
        "prefill_attention_backend": backends,
        "decode_attention_backend": backends,
        "linear_attn_backend": ("triton",),
        "linear_attn_prefill_backend": (None,),
        "linear_attn_decode_backend": (None,),
        "moe_runner_backend": ("auto",),
        "moe_a2a_backend": (None, "none"),
        "cuda_graph_backend_prefill": (None, "disabled"),
        "model_impl": ("auto", "sglang"),
        "load_format": ("auto", "safetensors"),
        "weight_cache_mode": (None, "off"),
        "quantization": (None,),
        "kv_cache_dtype": ("auto", "fp8_e4m3") + ("bf16", "bfloat16") * (dtype == "bfloat16"),
        "quantization_param_path": (None,),
        "mamba_ssm_dtype": (None, "float32", "bfloat16"),
        "disaggregation_mode": ("null",),
        **dict.fromkeys(_DEGREES_HELD_AT_ONE, (None, 1)),
    }
    refused = [
        f"{_flag(name)} {getattr(args, name)}"
        for name, values in honoured.items()
        if getattr(args, name) not in values
    ]
    refused += [_flag(name) for name in _FEATURES_WE_LACK if getattr(args, name)]
    refused += unsupported_with_speculation(args, on_cpu=device_type == "cpu")
    for variable, values in (
        (envs.SGLANG_MAMBA_CONV_DTYPE, (dtype,)),
        (envs.SGLANG_MAMBA_SSM_DTYPE, honoured["mamba_ssm_dtype"]),
        (envs.SGLANG_ENABLE_METADATA_GLUE_GRAPH, (False,)),  # would freeze the page table's width
    ):
        if variable.is_set() and variable.get() not in values:
            refused.append(f"{variable.name}={variable.get()}")
    refuse_for_our_model(refused, "SGLang")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


_DEGREES_HELD_AT_ONE = (
    "attn_dp_size",
    "attn_cp_size",
    "dcp_size",
    "moe_dp_size",
    "dwdp_size",
    "lm_head_vp_size",
)
_FEATURES_WE_LACK = (
    "dllm_algorithm",
    "enable_lora",
    "lora_paths",
    "is_embedding",
    "encoder_only",
    "language_only",
    "enable_mis",
    "rl_on_policy_target",
    "enable_return_routed_experts",
    "enable_torch_compile",
    "enable_prefill_cp",
    "enable_dp_lm_head",
    "enable_layernorm_sp",
    "enable_two_batch_overlap",
    "enable_eplb",
    "ep_num_redundant_experts",
    "elastic_ep_backend",
    "enable_paged_experts",
    "kt_weight_path",
    "cpu_offload_gb",
    "enable_unified_memory",
    "enable_page_major_kv_layout",
    "enable_kv_cache_sharding",
    "enable_int8_mamba_checkpoint",
    "enable_linear_replayssm",
)
