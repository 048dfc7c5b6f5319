"""Checks and completes SGLang's arguments for a DSpark draft beside our model."""

from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.environ import envs

from k3_plugin.errors import K3Error
from k3_plugin.serving.draft import check_draft
from k3_plugin.serving.plan import Plan
from k3_sglang.compat.dspark import resolve_as_on_a_gpu

DRAFT_BACKEND = "k3_plugin_draft"


def uses_dspark(args: Any) -> bool:
    return (args.speculative_algorithm or "").upper() == "DSPARK"


def unsupported_with_dspark(args: Any, on_cpu: bool) -> dict[str, bool]:
    """Names each option that does not go with a DSpark draft, and says if it is given."""
    verify_mode = envs.SGLANG_RAGGED_VERIFY_MODE.get()
    honoured: dict[str, tuple[Any, ...]] = {
        "speculative_draft_model_quantization": (None, "unquant"),
        "speculative_dspark_lm_head_dtype": (None,),
    }
    if on_cpu:
        honoured |= {
            "speculative_draft_attention_backend": (None, DRAFT_BACKEND),
            "speculative_draft_kv_cache_dtype": (None, "auto", "bf16", "bfloat16", "fp8_e4m3"),
            "speculative_draft_window_size": (None,),
            "speculative_dflash_draft_kv_ring": (None, False),
            "speculative_use_block_verification": (False,),
        }
    return {f"SGLANG_RAGGED_VERIFY_MODE={verify_mode}": verify_mode != "static"} | {
        f"--{name.replace('_', '-')} {getattr(args, name)}": getattr(args, name) not in values
        for name, values in honoured.items()
    }


def dspark_defaults(args: Any, plan: Plan) -> dict[str, Any]:
    if not args.speculative_draft_model_path:
        raise K3Error("--speculative-algorithm DSPARK needs --speculative-draft-model-path.")
    check_draft(plan, args.speculative_draft_model_path, args.speculative_draft_model_revision)
    if plan.device_type != "cpu":
        return {}
    choices.add_draft_attention_backend_choices([DRAFT_BACKEND])
    resolve_as_on_a_gpu(DRAFT_BACKEND)
    return {"speculative_draft_attention_backend": DRAFT_BACKEND}
