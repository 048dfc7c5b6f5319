"""Builds the start-up plan from SGLang's arguments."""

import json
from typing import Any

import torch

from k3_plugin.serving.plan import HostFacts, Plan, make_plan
from k3_sglang.model_config import stored_model

STORAGE_BACKEND = "k3"

_DTYPE_ALIASES = {"auto": "bfloat16", "float": "float32", "half": "float16"}


def read_plan(args: Any) -> Plan:
    from sglang.srt.environ import envs
    from sglang.srt.utils import get_device

    dtype = str(args.dtype).removeprefix("torch.").lower()
    host = HostFacts(
        name="SGLang",
        device_type=(args.device or get_device()).partition(":")[0],
        dtype=vars(torch).get(_DTYPE_ALIASES.get(dtype, dtype), dtype),
        deterministic=args.enable_deterministic_inference,
        bf16_state=(args.mamba_ssm_dtype or envs.SGLANG_MAMBA_SSM_DTYPE.get()) == "bfloat16",
        fp8_pages=args.kv_cache_dtype == "fp8_e4m3",
        tensor_ranks=args.tp_size,
        stages=args.pp_size,
        expert_groups=args.ep_size,
        machines=args.nnodes,
        ranks_here=max(args.dp_size * args.tp_size * args.pp_size // args.nnodes, 1),
        cache_options=storage_options(args),
    )
    return make_plan(host, stored_model(args))


def storage_options(args: Any) -> dict[str, Any] | None:
    """Returns the storage backend's options, if the flags name our backend."""
    try:
        options = json.loads(args.hicache_storage_backend_extra_config or "{}")
    except ValueError:  # SGLang also takes a file's name here
        return None
    ours = isinstance(options, dict) and options.get("backend_name") == STORAGE_BACKEND
    return options if ours and args.hicache_storage_backend == "dynamic" else None
