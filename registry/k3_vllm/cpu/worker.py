"""vLLM's CPU worker, given its share of the machine's cores and memory."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm import envs
from vllm.config import VllmConfig
from vllm.v1.worker.cpu_worker import CPUWorker

from k3_plugin.serving.memory import LEAST_CONTEXT, cache_budget, count_weights, sequence_bytes
from k3_plugin.serving.support import ARCHITECTURES, gpu_needed
from k3_plugin.system.machine import available_bytes
from k3_vllm import logger
from k3_vllm.compat import cpu as compat
from k3_vllm.cpu.runner_ops import RUNNER_OPS
from k3_vllm.cpu.sockets import bind_worker
from k3_vllm.cpu.speculation import SpeculativeRunner
from k3_vllm.plan import read_plan

# A small model gets room for this many full-length requests, rather than all that memory allows.
_ENOUGH_REQUESTS = 256
# A request holds three KDA states. Whole blocks, and one that is never handed out, add the rest.
_LEAST_STATES, _ROUNDING = 4, 1.25


class K3CpuWorker(CPUWorker):
    def __init__(self, vllm_config: VllmConfig, *args: Any, **kwargs: Any) -> None:
        if (architecture := vllm_config.model_config.architecture) not in ARCHITECTURES:
            raise gpu_needed("vLLM", architecture)
        self._ranks_here = read_plan(vllm_config).host.ranks_here
        compat.supply_runner_ops(RUNNER_OPS)
        compat.sample_without_triton()
        compat.share_numa_nodes(vllm_config.parallel_config)
        super().__init__(vllm_config, *args, **kwargs)

    def init_device(self) -> None:
        torch.set_num_threads(bind_worker(self.parallel_config, self.local_rank, self._ranks_here))
        compat.keep_threads()
        if envs.VLLM_BATCH_INVARIANT:
            compat.keep_torch_ops()
        if self.speculative_config:
            compat.replace_cpu_runner(SpeculativeRunner)
        super().init_device()
        compat.commit_memory_on_use(self.model_runner)

    def execute_model(self, *args: Any, **kwargs: Any) -> Any:
        with self._telling_other_ranks():
            return super().execute_model(*args, **kwargs)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with self._telling_other_ranks():  # the head gathers its logits from them
            return super().sample_tokens(*args, **kwargs)

    @contextmanager
    def _telling_other_ranks(self) -> Iterator[None]:
        """Passes on an error. vLLM would only log it, and leave the other ranks waiting."""
        try:
            yield
        except Exception:
            if shared := self.model_runner.get_model().collectives.shared:
                shared.leave()
            raise

    def determine_available_memory(self) -> int:
        if self.cache_config.kv_cache_memory_bytes is not None:
            return super().determine_available_memory()
        model = self.model_runner.get_model()
        layers = self.model_runner.get_kv_cache_layer_configs().values()
        one_request = sum(layer.max_memory_usage_bytes(self.vllm_config) for layer in layers)
        rank = (model.k3_config, model.placement, model.plan.numerics)
        state, token = sequence_bytes(*rank, model.plan.host.dtype)
        least = _LEAST_STATES * state + LEAST_CONTEXT * token
        if self.model_config.original_max_model_len != -1:  # the user's own length must fit
            least = max(least, one_request)
        budget = cache_budget(
            available=available_bytes() // self._ranks_here,
            weights=count_weights(*rank),
            fraction=self.cache_config.gpu_memory_utilization,
            least=int(_ROUNDING * least),
        )
        budget = min(budget, _ENOUGH_REQUESTS * one_request)
        logger.info("The cache may grow to %.2f GiB (--kv-cache-memory-bytes)", budget / 2**30)
        return budget
