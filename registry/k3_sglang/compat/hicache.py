"""What HiCache needs in order to run with our storage backend. Used only when that is on."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from k3_plugin.system.memory import untouched_zeros
from k3_sglang import logger
from k3_sglang.compat.hooks import replace

weights_changed = threading.Event()

_WEIGHT_UPDATES = (
    "update_weights_from_disk",
    "update_weights_from_distributed",
    "update_weights_from_tensor",
    "update_weights_from_ipc",
    "begin_weight_update",
)


def watch_weight_updates() -> None:
    """After one, the fingerprint is of other weights, and no backend is told."""
    from sglang.srt.managers.scheduler_components.weight_updater import (
        SchedulerWeightUpdaterManager,
    )

    def watched(update: Callable[..., Any]) -> Callable[..., Any]:
        def update_and_stop_caching(*args: Any, **kwargs: Any) -> Any:
            logger.warning(
                "The weights are being updated, so the tiered cache is off until a restart"
            )
            weights_changed.set()
            return update(*args, **kwargs)

        return update_and_stop_caching

    for name in _WEIGHT_UPDATES:
        replace(
            SchedulerWeightUpdaterManager,
            name,
            watched(getattr(SchedulerWeightUpdaterManager, name)),
        )


def copy_without_native_kernels() -> None:
    """Host pools are pinned by CUDA and filled by `sgl_kernel`, and hold back 10 GiB of RAM."""
    from sglang.srt.mem_cache.pool_host import base, common, mamba, mla

    def allocate(dims: Sequence[int], dtype: torch.dtype, **_: Any) -> Tensor:
        like = torch.empty(dims, dtype=dtype, device="meta")
        return (
            untouched_zeros(like.nbytes).view(dtype).view(dims)
            if like.nbytes
            else torch.empty(dims, dtype=dtype)
        )

    common.ALLOC_MEMORY_FUNCS["cpu"] = allocate
    replace(base, "HICACHE_HOST_MEMORY_RESERVE_BYTES", 0)
    for pool in (mamba, mla):  # which import these names only where `sgl_kernel` exists
        pool.transfer_kv_all_layer_direct_lf_pf = _to_host_pool
        pool.transfer_kv_per_layer_direct_pf_lf = _from_host_pool


def _to_host_pool(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    """From one [slots, ...] tensor a layer, into [pages, layers, page_size, ...]."""
    pages, offsets = dst_indices // page_size, dst_indices % page_size
    for source, target in zip(src_ptrs, dst_ptrs[0].unbind(1), strict=True):
        target[pages, offsets] = source[src_indices].reshape(len(pages), *target.shape[2:])


def _from_host_pool(
    src_ptrs: list[Tensor],
    dst_ptrs: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    layer_id: int,
    page_size: int,
) -> None:
    source, target = src_ptrs[0][:, layer_id], dst_ptrs[0]
    rows = source[src_indices // page_size, src_indices % page_size]
    target[dst_indices] = rows.reshape(len(rows), *target.shape[1:])
