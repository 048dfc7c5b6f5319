"""Runs SGLang's own K3 class on a CPU, with its Triton kernels in the interpreter.

The model, its attention backends, its kernels and its pools are all SGLang's. The plugin acts as it
does on a GPU. An `Engine` gets this with `extra={"own_class": True}`.
"""

import sys
from functools import cache
from unittest.mock import patch

from tests.hosts import sglang_probe

# What a CPU needs, where SGLang's default is for a GPU.
ARGUMENTS = {
    "attention_backend": "triton",
    "language_model_only": True,
    "disable_decode_cuda_graph": True,
    "disable_prefill_cuda_graph": True,
    "hicache_io_backend": "direct",
    "hicache_mem_layout": "page_first_direct",
    "sleep_on_idle": True,
    "watchdog_timeout": 3600,
    "context_length": 512,
    "max_running_requests": 4,
}


def choose_as_on_a_gpu():
    import torch

    from k3_plugin.serving import choices, plan

    torch.cuda.get_device_capability = lambda *_: (9, 0)  # K3.1's configuration asks
    plan.choose = lambda device_type, *others: choices.choose("cuda", *others)


def allow_dspark():
    from k3_sglang.compat.dspark import resolve_as_on_a_gpu

    resolve_as_on_a_gpu("triton")
    return {"speculative_draft_attention_backend": "triton"}


def run_scheduler(server_args, *args, **kwargs):
    choose_as_on_a_gpu()
    _interpret_kernels()
    _fit_to_cpu()
    _adapt_kda_kernels()
    _register_k3_alone()
    if server_args.speculative_algorithm:
        _fit_dspark_to_cpu()
    sglang_probe.run_scheduler(server_args, *args, **kwargs)


def _register_k3_alone():
    """Saves importing SGLang's 300 other models."""
    from sglang.srt.models import kimi_k3

    from k3_sglang.compat import hooks

    hooks.register_models("k3_sglang.models")
    registered = sys.modules["sglang.srt.models.registry"].ModelRegistry.models
    registered.update({model.__name__: model for model in kimi_k3.EntryClass})


def _fit_dspark_to_cpu():
    from sglang.srt.layers.attention.hybrid_linear_attn_backend import HybridLinearAttnBackend

    from k3_sglang.compat import dspark
    from k3_sglang.cpu.speculation import draft_slots, speculate_without_native_kernels

    speculate_without_native_kernels()
    dspark.skip_row_moves()
    dspark.skip_stream_records()
    dspark.find_slots_with(draft_slots)
    commit = HybridLinearAttnBackend.update_mamba_state_after_mtp_verify
    on_cuda = patch("torch.Tensor.is_cuda", True)  # its Triton kernels' wrappers insist
    HybridLinearAttnBackend.update_mamba_state_after_mtp_verify = on_cuda(commit)


def _fit_to_cpu():
    import torch
    from sglang.kernels.ops.mamba.causal_conv1d_triton import _CAUSAL_CONV1D_OP as convolution
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import attn_residual
    from sglang.srt.mem_cache.pool_host import dsa
    from sglang.srt.models import kimi_k3

    from k3_sglang.compat import cpu, hicache

    cpu.run_without_native_kernels()
    cpu.skip_pinning()
    cpu.default_to_cpu()
    dsa.transfer_kv_all_layer_direct_lf_pf = hicache._to_host_pool
    dsa.transfer_kv_per_layer_direct_pf_lf = hicache._from_host_pool
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
    # Its side streams, which it uses only inside CUDA graphs.
    kimi_k3.torch = _Except(torch, cuda=_Except(torch.cuda, Stream=lambda: None))
    type(convolution).forward_native = type(convolution).forward_triton
    # Its Triton kernel leaves a width that is no multiple of 1,024 unwritten.
    attn_residual._mix_fused = attn_residual.aggregate_stream_torch


def _interpret_kernels():
    """Does what TRITON_INTERPRET would before the fork, and accepts what the compiler accepts."""
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import JITFunction, autotuner, interpreter

    from tests.interpreter import speed_up_interpreter

    speed_up_interpreter()
    interpreted = cache(interpreter.InterpretedFunction)
    JITFunction.run = lambda kernel, *args, **named: interpreted(kernel.fn).run(*args, **named)
    JITFunction.__call__ = lambda helper, *args, **named: interpreted(helper.fn)(*args, **named)
    autotuner.Autotuner.prune_configs = lambda tuner, arguments: tuner.configs[:1]
    autotuner.Autotuner._bench = lambda *_, **__: [0]
    libdevice.exp = lambda x: tl.exp(x)
    memory = interpreter._interpreter
    interpreter._interpreter = _Except(
        memory,
        load=lambda at, mask, *rest: memory.load(at, mask.astype(bool), *rest),
        store=lambda at, values, mask: memory.store(at, values, mask.astype(bool)),
    )


def _adapt_kda_kernels():
    import sglang.srt.layers.attention.linear.kda_backend  # noqa: F401
    import triton.language as tl
    from sglang.kernels.ops.attention.fla import chunk_delta_h, chunk_intra

    # The interpreter replaces `tl.exp` while a kernel runs, and misses a copy of it.
    for name, module in list(sys.modules.items()):
        if name.startswith("sglang.kernels.ops.attention.fla"):
            for copy in {"exp", "exp2", "log", "log2", "gather"} & set(vars(module)):
                setattr(module, copy, lambda *args, copy=copy: getattr(tl, copy)(*args))
    chunk_delta_h.range = lambda count: (tl.full((), index, tl.int32) for index in range(count))
    # The interpreter's bf16 products are wrong, so this kernel's stay in fp32.
    chunk_intra.language, chunk_intra.tl = tl, _Except(tl, bfloat16=tl.float32)


class _Except:
    """A module with a few of its names changed."""

    def __init__(self, module, **changes):
        vars(self).update(changes, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)
