import torch
import triton.language as tl
from vllm.v1.worker.cpu_worker import CPUWorker

from k3_vllm.compat import cpu as compat
from k3_vllm.cpu.runner_ops import RUNNER_OPS
from tests.interpreter import speed_up_interpreter
from tests.races import check_every_launch

speed_up_interpreter()
check_every_launch()
compat.supply_runner_ops({"init_cpu_memory_env": RUNNER_OPS["init_cpu_memory_env"]})


class InterpretedWorker(CPUWorker):
    def graph_facts(self):
        """What vLLM's graph capture would rely on."""
        from vllm.v1.worker.gpu.model_runner import GPUModelRunner

        groups = [group for groups in self.model_runner.attn_groups for group in groups]
        return {
            "gpu_runner": isinstance(self.model_runner, GPUModelRunner),
            "support": sorted(
                {
                    group.backend.get_builder_cls()
                    .get_cudagraph_support(self.vllm_config, group.kv_cache_spec)
                    .name
                    for group in groups
                }
            ),
            "decode_addresses": self.decode_addresses,
        }

    def load_model(self, *args, **kwargs):
        from vllm.forward_context import get_forward_context

        tl.debug_barrier = tl.core.debug_barrier  # vLLM's CPU worker hid it from the race check
        super().load_model(*args, **kwargs)
        self.decode_addresses = []

        def record(module, arguments):
            steps = (get_forward_context().attn_metadata or {}).values()
            if steps and all(step.sequences.max_query_len == 1 for step in steps):
                values = [
                    value
                    for step in steps
                    for value in (
                        *vars(step).values(),
                        step.sequences.query_start,
                        step.sequences.lengths,
                    )
                ]
                self.decode_addresses.append([v.data_ptr() for v in values if torch.is_tensor(v)])

        self.model_runner.get_model().register_forward_pre_hook(record)
