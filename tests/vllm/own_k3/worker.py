"""What vLLM's own K3 needs in order to run under Triton's interpreter."""

import importlib
import sys
from functools import partial

import torch
import triton.language as tl
from triton.runtime.autotuner import Autotuner
from vllm import _custom_ops
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.layers.mamba.ops import causal_conv1d
from vllm.models.kimi_k3.nvidia import kda, mla
from vllm.platforms import current_platform
from vllm.v1.attention.backends.mla import triton_mla
from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend
from vllm.v1.attention.ops import dcp
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.workspace import init_workspace_manager

from k3_vllm.compat import cpu as compat
from k3_vllm.cpu.runner_ops import RUNNER_OPS
from tests.interpreter import speed_up_interpreter
from tests.vllm.own_k3 import ops


class LoopIndex(int):
    """The interpreter's loop variables are plain ints, but these kernels cast them."""

    def to(self, dtype):
        return int(self)


def _call_builtin(name, *args, **kwargs):
    return getattr(tl, name)(*args, **kwargs)


def _interpret_kda_kernels():
    tune = Autotuner.run

    def run_first_config(tuner, *args, **kwargs):
        tuner.configs = tuner.configs[:1]
        return tune(tuner, *args, **kwargs)

    Autotuner.run = run_first_config
    importlib.import_module("vllm.models.kimi_k3.nvidia.ops.third_party.kda")
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm.") and ("third_party.kda" in name or "flash_linear" in name):
            module.range = lambda *bounds: map(LoopIndex, range(*bounds))
            for alias, value in list(vars(module).items()):  # bound before the interpreter's patch
                if getattr(value, "__triton_builtin__", 0) is True and hasattr(tl, value.__name__):
                    setattr(module, alias, partial(_call_builtin, value.__name__))

    # A prefill's convolution has a torch version. A decode's takes the Triton one.
    current_platform.is_cpu = lambda: False
    kda.causal_conv1d_update = importlib.reload(causal_conv1d).causal_conv1d_update
    del current_platform.is_cpu


def _restate_cuda_ops():
    compat.supply_runner_ops({"init_cpu_memory_env": RUNNER_OPS["init_cpu_memory_env"]})
    mla.fused_mla_kv_concat, mla.fused_mla_kv_pack_quant_fp8 = ops.join_keys, ops.join_fp8
    mla.fused_mla_key_concat_kv_cache_insert = ops.prefill
    mla.fused_mla_qkv_quant_kv_cache_fp8_insert = ops.prefill_fp8
    mla.fused_mla_decode_q_concat_kv_cache_insert = ops.decode
    _custom_ops.gather_and_maybe_dequant_cache = _custom_ops.cp_gather_cache = ops.gather
    _custom_ops.rms_norm, _custom_ops.rotary_embedding = ops.rms_norm, ops.rotary_embedding

    dcp.correct_attn_out = ops.weigh_by_rank
    triton_mla.decode_attention_fwd = ops.attend  # the interpreter takes seconds over it

    mla_attention.backend_supports_prefill_query_quantization = lambda: True
    attend = CPUSDPAMLAPrefillBackend._ragged_sdpa
    CPUSDPAMLAPrefillBackend._ragged_sdpa = lambda backend, q, k, v, *args, **kwargs: attend(
        backend, q, k, v.float(), *args, **kwargs
    )


speed_up_interpreter()
torch.Tensor.is_xpu = property(lambda self: True)  # vLLM asserts an accelerator's tensors
torch.cuda.get_device_capability = lambda device=None: (8, 9)  # a draft's cache writer asks
_interpret_kda_kernels()
_restate_cuda_ops()


class Worker(CPUWorker):
    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device, num_lanes=2)


class Probe:
    def fill_caches_with_nan(self):
        for cache in self.model_runner.kv_caches:
            cache.view(torch.uint8).fill_(0xFF)  # NaN in each of the float types

    def draft_cache(self, first, end):
        """A sum of each draft layer's values for each of these tokens of the last request."""
        runner, sums, tokens = self.model_runner, [], torch.arange(first, end)
        for number, group in enumerate(runner.kv_cache_config.kv_cache_groups):
            table = runner.block_tables.input_block_tables[number][0]
            for name in group.layer_names:
                layer = self.vllm_config.compilation_config.static_forward_context[name]
                if layer.is_draft_layer:
                    size = layer.kv_cache.shape[2]
                    rows = layer.kv_cache[table[tokens // size], :, tokens % size]
                    sums += rows.abs().sum((1, 2)).tolist()
        return sums
