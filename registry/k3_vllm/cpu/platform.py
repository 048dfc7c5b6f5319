"""The platform that lets vLLM's official wheel run on a machine with no GPU."""

import os
from typing import TYPE_CHECKING, Any

from vllm.platforms.cpu import CpuPlatform

from k3_plugin.errors import K3Error
from k3_plugin.system.fork_safety import make_fork_safe
from k3_plugin.system.machine import CPU_STEP_SECONDS
from k3_vllm.compat import cpu as compat

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class K3CpuPlatform(CpuPlatform):
    # Inductor would spend half a minute compiling the sampler's helpers.
    simple_compile_backend = "eager"

    @classmethod
    def import_kernels(cls) -> None:
        """Imports nothing, as the wheel's compiled ops all need CUDA."""

    @classmethod
    def adapt_host(cls) -> None:
        """Runs in every process, as the plugin registers its model."""
        from k3_vllm.cpu.sockets import default_to_nodes

        compat.bind_no_threads_by_default()
        compat.before_parallel_config(default_to_nodes)
        compat.wait_asleep()
        compat.await_replies_asleep()

    def is_sleep_mode_available(self) -> bool:
        """Refuses the flag by name. vLLM asks only when it is given, and before any hook."""
        raise K3Error("--enable-sleep-mode frees a GPU's memory, and there is no GPU. Drop it.")

    def is_cumem_allocator_available(self) -> bool:
        raise K3Error("--enable-cumem-allocator needs a GPU. Drop it.")

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from k3_vllm.cpu.requests import check_sampling

        check_sampling(params)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        """Replaces the stock hook, which wants triton-cpu and turns off caching for hybrids."""
        from vllm import envs
        from vllm.config import CompilationMode, CUDAGraphMode

        parallel, compilation = vllm_config.parallel_config, vllm_config.compilation_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "k3_vllm.cpu.worker.K3CpuWorker"
        compilation.mode = CompilationMode.NONE
        compilation.cudagraph_mode = CUDAGraphMode.NONE
        compilation.cudagraph_capture_sizes = []
        compilation.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        compat.allow_speculation_on_cpu()
        if vllm_config.model_config is not None:
            compat.fit_context_to_memory(vllm_config.model_config)
        if envs.VLLM_CPU_KVCACHE_SPACE and vllm_config.cache_config.kv_cache_memory_bytes is None:
            vllm_config.cache_config.kv_cache_memory_bytes = envs.VLLM_CPU_KVCACHE_SPACE << 30

        os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", str(CPU_STEP_SECONDS))
        binds_threads = envs.VLLM_CPU_OMP_THREADS_BIND != "nobind"
        if binds_threads and parallel.distributed_executor_backend == "uni":
            parallel.distributed_executor_backend = "mp"
        # A binding is read only when OpenMP loads, so it needs a new process too.
        if binds_threads or not make_fork_safe():
            os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
