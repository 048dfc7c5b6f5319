"""Fits SGLang's own DSpark worker to our model, and to a CPU, where it runs mostly in torch."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from k3_plugin.hosts.reach import patches, uses

_VERIFY = "sglang.srt.speculative.dspark_components.dspark_verify"


@cache
@patches("sglang.srt.arg_groups.speculative_hook:_handle_dspark")
def resolve_as_on_a_gpu(resolve: Any, backend: str) -> Any:
    """Gets past the refusal of a CPU, which opens the step that completes DSpark's arguments."""

    def resolve_for_cpu(server_args: Any) -> None:
        if resolving_view(server_args).speculative_draft_attention_backend != backend:
            return resolve(server_args)
        declare_resolution(server_args, "k3-plugin", device="cuda")
        resolve(server_args)
        return declare_resolution(server_args, "k3-plugin", device="cpu")

    return resolve_for_cpu


@patches("sglang.srt.models.dspark:DSparkDraftMixin.attach_shared_modules")
def after_loading(attach: Any, adapt: Callable[[Any, Any], None]) -> Any:
    """Calls `adapt` with the draft model and the head that it shares, before its first use."""

    def attach_and_adapt(draft: Any, **shared: Any) -> None:
        attach(draft, **shared)
        adapt(draft, shared["lm_head"])

    return attach_and_adapt


@patches("sglang.srt.configs.model_config:ModelConfig.__init__")
def configure_draft_with(build: Any, overrides: str) -> Any:
    """Gives the draft these overrides. SGLang would give it the model's, which hold ours."""

    def build_config(*args: Any, **named: Any) -> None:
        if named.get("is_draft_model"):
            named["model_override_args"] = overrides
        build(*args, **named)

    return build_config


@uses(f"{_VERIFY}:accept_draft_tokens")
@patches(f"{_VERIFY}:TargetVerifyExecutor.accept_and_finalize")
def replace_acceptance(finalize: Any, accept: Callable[..., Any]) -> Any:
    """Replaces the step that accepts drafts, which needs Triton for a request that samples.

    `accept` is also given `past`, each request's length before the step. Only its caller has that.
    """

    def finalize_with_ours(executor: Any, **named: Any) -> Any:
        _accept_with(partial(accept, past=named["prefix_lens"]))
        return finalize(executor, **named)

    return finalize_with_ours


@patches(f"{_VERIFY}:accept_draft_tokens")
def _accept_with(_: Any, accept: Callable[..., Any]) -> Any:
    return accept


@patches("sglang.srt.mem_cache.memory_pool:MHATokenToKVPool._init_kv_copy_and_warmup")
def skip_row_moves(_: Any) -> Any:
    """Skips warming a Triton kernel that moves cache rows. Only a tree of drafts moves any."""
    return lambda pool: None


@patches("sglang.kernels.ops.speculative.cache_locs:assign_extend_cache_locs_func")
def find_slots_with(_: Any, draft_slots: Callable[..., Any]) -> Any:
    """Supplies a block's cache slots. On an unknown platform, SGLang's function returns None."""
    return draft_slots


@patches("torch:Tensor.record_stream")
def skip_stream_records(_: Any) -> Any:
    """Lets each step tie a tensor to its stream, which torch refuses for the CPU's."""
    return lambda *_: None
