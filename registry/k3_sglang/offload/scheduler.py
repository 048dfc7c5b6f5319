"""Prepares a scheduler process whose HiCache will use our backend."""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.runtime_context import get_parallel, get_server_args

from k3_plugin.cache.api import PAGE_TOKENS, UnknownLayoutError
from k3_plugin.checkpoint.folder import locate
from k3_plugin.serving.cache_identity import DraftModel
from k3_sglang.compat import hicache, page_hashes, prompts, snapshots, stopping
from k3_sglang.model_config import name_and_url
from k3_sglang.offload.backend import K3Storage
from k3_sglang.offload.pools import HostPools


def prepare_for_storage(server_args: Any) -> None:
    # Whoever's model serves, a snapshot filed under the wrong prefix must not reach the store.
    snapshots.keep_on_page_boundaries(PAGE_TOKENS)
    snapshots.keep_prompt_ends()
    page_hashes.hash_in_python()
    prompts.remember_salts()
    prompts.on_first_step(_if_ours(K3Storage.count_tokens))
    stopping.write_before_stopping(_if_ours(K3Storage.close))
    hicache.watch_weight_updates()
    hicache.allow_stages_without_kda()
    hicache.once_pools_exist(open_storage)
    if resolving_view(server_args).device == "cpu":
        hicache.copy_without_native_kernels()


def open_storage(controller: Any, draft_config: Any) -> None:
    """Gives the backend HiCache's pools. `draft_config` is that of the draft model, if any."""
    if controller is None:
        raise UnknownLayoutError("it has turned HiCache off for these flags")
    heads = draft_config.get_total_num_kv_heads() if draft_config else 0
    pools = HostPools(controller.mem_pool_host.entry_map, controller.storage_config.tp_size, heads)
    draft = None
    if draft_config:
        # Only the last stage holds a draft, but the keys of every stage describe it.
        stages, args = get_parallel().pp_group, resolving_view(get_server_args())
        if described := stages.all_gather_object(pools.draft)[-1]:
            name, url = name_and_url(args.speculative_draft_model_path)
            folder = locate(name, args.speculative_draft_model_revision, args.download_dir)
            draft = DraftModel(folder, described, url)
    K3Storage.memory = pools, draft
    controller.storage_backend.on_host_pools_registered()


def _if_ours(method: Callable[[K3Storage, Any], None]) -> Callable[[Any, Any], None]:
    """An operator may attach another backend to a running server."""
    return lambda backend, value: method(backend, value) if isinstance(backend, K3Storage) else None
