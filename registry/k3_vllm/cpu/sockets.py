"""Puts one of vLLM's ranks on each NUMA node, unless its flags place them."""

import os
from typing import Any

from vllm import envs
from vllm.config import ModelConfig, ParallelConfig

from k3_plugin.serving.sockets import bind_rank, choose_layout, threads_under_host
from k3_plugin.serving.support import ARCHITECTURES
from k3_plugin.system.machine import thread_count
from k3_vllm import logger
from k3_vllm.compat.cpu import THREAD_BINDING
from k3_vllm.plan import stored_model


def default_to_nodes(args: Any, model_config: ModelConfig) -> None:
    """Completes vLLM's `EngineArgs`, before it builds a parallel config from them."""
    if model_config.architecture not in ARCHITECTURES:
        return
    if args.numa_bind is False:  # a worker cannot tell that from what vLLM itself decides
        os.environ.setdefault(THREAD_BINDING, "nobind")
    sizes = (args.tensor_parallel_size, args.pipeline_parallel_size, args.data_parallel_size)
    if max(*sizes, args.nnodes) > 1:
        return
    drafts = args.speculative_config or {}
    given = {
        "--numa-bind": args.numa_bind is not None or args.numa_bind_nodes or args.numa_bind_cpus,
        THREAD_BINDING: os.environ.get(THREAD_BINDING),
        "CPU_VISIBLE_MEMORY_NODES": os.environ.get("CPU_VISIBLE_MEMORY_NODES"),
        "--distributed-executor-backend": args.distributed_executor_backend,
        "VLLM_ENABLE_V1_MULTIPROCESSING=0": not envs.VLLM_ENABLE_V1_MULTIPROCESSING,
        # Every rank would take this much.
        "--kv-cache-memory-bytes": args.kv_cache_memory_bytes,
        "VLLM_CPU_KVCACHE_SPACE": envs.VLLM_CPU_KVCACHE_SPACE,
        "--num-gpu-blocks-override": args.num_gpu_blocks_override,
        "--kv-transfer-config": args.kv_transfer_config,
        "a draft model": (args.spec_model or drafts.get("model")) not in (None, "ngram"),
    }
    config, context = stored_model(model_config).config, args.max_model_len or 0
    layout = choose_layout(config, envs.VLLM_BATCH_INVARIANT, context, given, logger)
    if layout.ranks > 1:
        args.tensor_parallel_size = layout.ranks
        args.enable_expert_parallel = layout.expert_groups > 1


def bind_worker(parallel: ParallelConfig, local_rank: int, ranks_here: int) -> int:
    """Returns the worker's count of threads."""
    rank = parallel.get_local_gpu_index(local_rank) % ranks_here
    if parallel.numa_bind and (places := parallel.numa_bind_cpus or parallel.numa_bind_nodes):
        return threads_under_host(rank, ranks_here, places)
    # Another executor does not say how many ranks it puts on this machine.
    if os.environ.get(THREAD_BINDING) or parallel.distributed_executor_backend not in ("mp", "uni"):
        return thread_count(ranks_here)
    return bind_rank(rank, ranks_here, logger)
