"""Patches vLLM where it expects a GPU, or cores to spare."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sized
from functools import cache, partial
from typing import Any

from k3_plugin.hosts.reach import patches, uses

THREAD_BINDING = "VLLM_CPU_OMP_THREADS_BIND"
_QUEUE = "vllm.distributed.device_communicators.shm_broadcast:MessageQueue"
_SPIN_SECONDS = 0.005


@uses("vllm.config.model:ModelConfig.original_max_model_len")
def fit_context_to_memory(model_config: Any) -> None:
    """Acts as `--max-model-len auto` where none was given: a million tokens need 27 GiB."""
    if model_config.original_max_model_len is None:
        model_config.original_max_model_len = -1


@uses("vllm.config.parallel:ParallelConfig.assigned_physical_gpu_ids")
def share_numa_nodes(parallel_config: Any) -> None:
    """Lets data-parallel replicas share a NUMA node. vLLM refuses any that has none of its own."""
    parallel_config.assigned_physical_gpu_ids = None


@patches("vllm.engine.arg_utils:EngineArgs.create_model_config")
def before_parallel_config(create: Any, adjust: Callable[[Any, Any], None]) -> Any:
    """Lets `adjust` change the parallel sizes, once the model is known. A hook comes too late."""

    def create_and_adjust(args: Any) -> Any:
        adjust(args, model_config := create(args))
        return model_config

    return create_and_adjust


@uses("vllm.envs:environment_variables")
def bind_no_threads_by_default() -> None:
    """vLLM's default holds a core back from each rank, and wants a NUMA node for each.

    Setting the variable would hide from the workers whether the user did.
    """
    from vllm.envs import environment_variables

    environment_variables[THREAD_BINDING] = lambda: os.environ.get(THREAD_BINDING, "nobind")


@patches("vllm.distributed.device_communicators.shm_broadcast:SpinCondition")
def wait_asleep(condition: Any) -> Any:
    """Stops the engine from spinning for a second after each step, on a core that a rank needs.

    A reader still spins for a moment, as ZeroMQ may drop a wake-up that closely follows another.
    """
    return partial(condition, busy_loop_s=_SPIN_SECONDS)


@uses(f"{_QUEUE}._is_remote_reader", f"{_QUEUE}._spin_condition")
@patches(f"{_QUEUE}.spin_until_readable")
def await_replies_asleep(spin: Any) -> Any:
    """Stops the engine from spinning all through a step. Its callers look again when it returns."""

    def wait(queue: Any, pending: Sized, deadline: float) -> None:
        if queue._is_remote_reader:
            spin(queue, pending, deadline)
        elif not pending and (left := deadline - time.monotonic()) > 0:
            queue._spin_condition.wait(timeout_ms=math.ceil(1000 * min(left, _SPIN_SECONDS)))

    return wait


@cache
@patches("vllm.config.vllm:VllmConfig._get_standalone_cpu_model_runner_unsupported_features")
def allow_speculation_on_cpu(unsupported: Any) -> Any:
    """Lifts the CPU runner's refusal of speculation, which our subclass of it adds."""
    return lambda config: [name for name in unsupported(config) if name != "speculative decoding"]


@patches("vllm.v1.worker.cpu.standalone_model_runner:StandaloneCPUModelRunner")
def replace_cpu_runner(_: Any, runner: type) -> type:
    """Has the CPU worker build `runner`. It has no setting for that."""
    return runner


@patches("vllm.model_executor.models.qwen3_dflash:Attention")
def replace_draft_attention(_: Any, layer: type) -> type:
    """Has vLLM's draft model build `layer`. Its attention backends all need compiled ops."""
    return layer


@patches(
    "vllm.model_executor.layers.utils:dispatch_cpu_unquantized_gemm",
    "vllm.model_executor.layers.vocab_parallel_embedding:dispatch_cpu_unquantized_gemm",
)
def multiply_with(_: Any, linear: Callable[[Any, Any], Any]) -> Any:
    """Gives vLLM's linear layers our product. Theirs is compiled, or else slow in bf16."""

    def choose_product(layer: Any, remove_weight: bool) -> None:
        layer.cpu_linear = lambda x, weight, bias: linear(x, weight)

    return choose_product


def supply_runner_ops(ops: Mapping[str, Callable[..., Any]]) -> None:
    """Stands in for `vllm._C`, which vLLM's CPU runner calls and the official wheel lacks."""
    import torch

    for name, op in ops.items():
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, op)


@patches("vllm.v1.sample.ops.topk_topp_sampler:HAS_TRITON")
def sample_without_triton(_: Any) -> bool:
    """Keeps top-k off Triton. With `CUDA_VISIBLE_DEVICES=""` vLLM expects a GPU to appear."""
    return False


@patches("vllm.model_executor.determinism.batch_invariant:init_batch_invariance")
def keep_torch_ops(_: Any) -> Any:
    """Stops `VLLM_BATCH_INVARIANT` from replacing torch's softmax and mean with Triton kernels."""
    return lambda: None


@patches("vllm.v1.worker.gpu_worker:set_torch_threads_for_runtime")
def keep_threads(_: Any) -> Any:
    """Stops vLLM from dropping to one thread after loading, which suits only a GPU's process."""
    return lambda: None


@patches("vllm.v1.worker.utils:_allocate_kv_cache_buffer")
@uses("vllm.v1.worker.cpu.states:CPURequestState.all_token_ids")
def commit_memory_on_use(_: Any, model_runner: Any) -> Any:
    """Stops vLLM from writing zeros over its cache, and over a token table of 1 GiB for K3."""
    from k3_plugin.system.memory import untouched_zeros

    states = model_runner.req_states
    states.all_token_ids = untouched_zeros(states.all_token_ids.shape, states.all_token_ids.dtype)
    return lambda size, device=None: untouched_zeros([size])
