"""Lets SGLang's own DSpark worker run on a CPU. Nearly all of its kernels have a torch version."""

from collections.abc import Callable
from functools import cache
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from k3_plugin.hosts.reach import patches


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


@patches("sglang.srt.speculative.dspark_components.dspark_verify:accept_draft_tokens")
def replace_acceptance(_: Any, accept: Callable[..., Any]) -> Any:
    """Replaces the step that accepts drafts, which needs Triton for a request that samples."""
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
