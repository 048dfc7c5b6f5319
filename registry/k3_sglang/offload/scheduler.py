"""Prepares a scheduler process whose HiCache will use our backend."""

from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view

from k3_plugin.cache.api import PAGE_TOKENS
from k3_sglang.compat import hicache, page_hashes, prompts, snapshots, stopping


def prepare_for_storage(server_args: Any) -> None:
    # Whoever's model serves, a snapshot filed under the wrong prefix must not reach the store.
    snapshots.keep_on_page_boundaries(PAGE_TOKENS)
    snapshots.keep_prompt_ends()
    page_hashes.hash_in_python()
    prompts.remember_salts()
    prompts.on_first_step(lambda backend, request: backend.count_tokens(request))
    stopping.write_before_stopping()
    hicache.watch_weight_updates()
    hicache.allow_stages_without_kda()
    if resolving_view(server_args).device == "cpu":
        hicache.copy_without_native_kernels()
