"""What HiCache needs in order to run with our storage backend. Used only when that is on."""

import threading
from collections.abc import Callable
from typing import Any

from torch import Tensor

from k3_plugin.hosts.reach import patches, uses
from k3_plugin.system.memory import untouched_zeros
from k3_sglang import logger

weights_changed = threading.Event()

_UPDATER = "sglang.srt.managers.scheduler_components.weight_updater:SchedulerWeightUpdaterManager"
_POOLS = "sglang.srt.mem_cache.pool_host"
_COPIES = ("transfer_kv_all_layer_direct_lf_pf", "transfer_kv_per_layer_direct_pf_lf")


@patches(
    f"{_UPDATER}.update_weights_from_disk",
    f"{_UPDATER}.update_weights_from_distributed",
    f"{_UPDATER}.update_weights_from_tensor",
    f"{_UPDATER}.update_weights_from_ipc",
    f"{_UPDATER}.begin_weight_update",
)
def watch_weight_updates(update: Callable[..., Any]) -> Any:
    """Turns the cache off before the weights change. SGLang does not tell a backend of that."""

    def stop_caching_and_update(*args: Any, **kwargs: Any) -> Any:
        logger.warning("The weights are being updated, so the tiered cache is off until a restart")
        weights_changed.set()
        return update(*args, **kwargs)

    return stop_caching_and_update


@patches("sglang.srt.mem_cache.kv_cache_builder:build_kv_cache")
def once_pools_exist(build: Any, then: Callable[[Any, Any], None]) -> Any:
    """Calls `then` with HiCache's controller, and the config of the draft model if there is one.

    SGLang adds a draft's pool only after it has told the backend that the pools are complete.
    """

    def build_and_tell(*, tp_worker: Any, **others: Any) -> Any:
        built = build(tp_worker=tp_worker, **others)
        draft_config = tp_worker.model_runner.spec_aux_config.draft_model_config
        then(built.tree_cache.cache_controller, draft_config)
        return built

    return build_and_tell


@patches(f"{_POOLS}.mamba:MambaPoolHost.backup_from_device_all_layer")
def allow_stages_without_kda(back_up: Any) -> Any:
    """Skips the copy of a pipeline stage's states if it has none, where SGLang would crash."""
    return lambda pool, *args, **kwargs: pool.num_mamba_layers and back_up(pool, *args, **kwargs)


@uses(
    f"{_POOLS}.base:HICACHE_HOST_MEMORY_RESERVE_BYTES",
    f"{_POOLS}.common:ALLOC_MEMORY_FUNCS",
    *(f"{_POOLS}.{pool}:{copy}" for pool in ("mamba", "mha", "mla") for copy in _COPIES),
)
def copy_without_native_kernels() -> None:
    """Runs the host pools with no CUDA pinning, no `sgl_kernel`, and no 10 GiB of RAM held back."""
    from sglang.srt.mem_cache.pool_host import base, common, mamba, mha, mla

    common.ALLOC_MEMORY_FUNCS["cpu"] = lambda dims, dtype, **_: untouched_zeros(dims, dtype)
    base.HICACHE_HOST_MEMORY_RESERVE_BYTES = 0
    for pool in (mamba, mha, mla):  # which import these names only where `sgl_kernel` exists
        pool.transfer_kv_all_layer_direct_lf_pf = _to_host_pool
        pool.transfer_kv_per_layer_direct_pf_lf = _from_host_pool


def _to_host_pool(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    """Copies one [slots, ...] tensor a layer, into [pages, layers, page_size, ...].

    A draft's pool has two targets: one for every layer's keys, and then one for the values.
    """
    pages, offsets = dst_indices // page_size, dst_indices % page_size
    layers = [layer for buffer in dst_ptrs for layer in buffer.unbind(1)]
    for source, target in zip(src_ptrs, layers, strict=True):
        target[pages, offsets] = source[src_indices].reshape(len(pages), *target.shape[2:])


def _from_host_pool(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    for source, target in zip(src_ptrs, dst_ptrs, strict=True):
        rows = source[src_indices // page_size, layer_id, src_indices % page_size]
        target[dst_indices] = rows.reshape(len(rows), *target.shape[1:])
