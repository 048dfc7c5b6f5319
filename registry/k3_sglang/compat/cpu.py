"""What SGLang assumes of a CPU that does not hold for us. Only our own schedulers are changed."""

from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed import bootstrap, parallel_state
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from torch.overrides import TorchFunctionMode

from k3_plugin.errors import K3Error
from k3_plugin.system.memory import untouched_zeros
from k3_sglang.compat.hooks import replace

_GIB = 2**30


def run_without_native_kernels() -> None:
    """SGLang wants a NUMA node a rank, and on Arm calls `sgl_kernel` for threads and sums."""
    replace(bootstrap, "_bind_threads_if_cpu", lambda **_: None)
    replace(bootstrap, "_init_cpu_threads_env", lambda **_: None)
    replace(parallel_state, "is_shm_available", lambda *_: False)


def skip_pinning() -> None:
    """Each decode step pins its snapshot mask, and torch refuses that with no accelerator."""
    replace(torch.Tensor, "pin_memory", lambda tensor, *_: tensor)


def size_pools_by(budget: Callable[[Any], int]) -> None:
    """SGLang takes all free memory, and mapped weights look free. `budget` is given the model."""

    def bytes_for_pages(configurator: Any, pre_model_load_memory: float) -> int:
        total = budget(configurator.model) / _GIB
        if (left := configurator._handle_max_mamba_cache(total)) <= 0:
            raise K3Error(
                f"The KDA states take all {total:.1f} GiB of the cache. Raise "
                "--mem-fraction-static, or lower --max-mamba-cache-size or --max-running-requests."
            )
        return int(left * _GIB)

    replace(KVCacheConfigurator, "_profile_available_bytes", bytes_for_pages)


def commit_pools_on_use() -> None:
    """SGLang writes zeros over its pools, which takes seconds and all their memory at once."""
    configure = KVCacheConfigurator.configure

    def configure_untouched(*args: Any, **kwargs: Any) -> Any:
        with _UntouchedZeros():
            return configure(*args, **kwargs)

    replace(KVCacheConfigurator, "configure", configure_untouched)


class _UntouchedZeros(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.zeros:
            shape_only: dict[str, Any] = kwargs | {"device": "meta"}
            like = torch.empty(*args, **shape_only)
            if size := like.nbytes:
                return untouched_zeros(size).view(like.dtype).view(like.shape)
        return func(*args, **kwargs)
