"""Patches what SGLang assumes about a CPU, only in the schedulers that run our model."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from k3_plugin.errors import K3Error
from k3_plugin.hosts.reach import patches, uses
from k3_plugin.system.memory import untouched_zeros

_GIB = 2**30
_CONFIGURATOR = "sglang.srt.mem_cache.kv_cache_configurator:KVCacheConfigurator"


@patches(
    "sglang.srt.distributed.bootstrap:_bind_threads_if_cpu",
    "sglang.srt.distributed.bootstrap:_init_cpu_threads_env",
    "sglang.srt.distributed.parallel_state:is_shm_available",
)
def run_without_native_kernels(_: Any) -> Any:
    """Skips thread binding, which wants a NUMA node a rank, and `sgl_kernel`'s shared memory."""
    return lambda *_, **__: None


@patches("torch:get_device_module")
def default_to_cpu(get: Any) -> Any:
    """Makes the CPU torch's default device module. A CUDA build picks CUDA, even with no GPU."""
    return wraps(get)(lambda device=None: get(device or "cpu"))  # Dynamo reads `__wrapped__`


@patches("torch:Tensor.pin_memory")
def skip_pinning(_: Any) -> Any:
    """Lets each decode step "pin" its snapshot mask, which torch refuses with no accelerator."""
    return lambda tensor, *_: tensor


@patches(f"{_CONFIGURATOR}._profile_available_bytes")
@uses(f"{_CONFIGURATOR}._handle_max_mamba_cache")
def size_pools_by(_: Any, budget: Callable[[Any], int]) -> Any:
    """Sizes the pools by `budget(model)`. SGLang would count mapped weights as free memory."""

    def bytes_for_pages(configurator: Any, pre_model_load_memory: float) -> int:
        total = budget(configurator.model) / _GIB
        if (left := configurator._handle_max_mamba_cache(total)) <= 0:
            raise K3Error(
                f"The KDA states take all {total:.1f} GiB of the cache. Raise "
                "--mem-fraction-static, or lower --max-mamba-cache-size or --max-running-requests."
            )
        return int(left * _GIB)

    return bytes_for_pages


@patches(f"{_CONFIGURATOR}.configure")
def commit_pools_on_use(configure: Any) -> Any:
    """Stops SGLang from writing zeros over its pools, which takes all their memory at once."""

    def configure_untouched(*args: Any, **kwargs: Any) -> Any:
        with _UntouchedZeros():
            return configure(*args, **kwargs)

    return configure_untouched


class _UntouchedZeros(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is not torch.zeros:
            return func(*args, **kwargs)
        like = func(*args, **dict[str, Any](kwargs, device="meta"))
        return untouched_zeros(like.shape, like.dtype)
