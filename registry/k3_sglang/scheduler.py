"""Readies a scheduler process that is about to build our model."""

import json
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.environ import envs
from sglang.srt.layers.attention.attention_registry import register_attention_backend

from k3_plugin.serving.loading import reload_refused
from k3_sglang.backends import KdaBackend, MlaBackend
from k3_sglang.compat import determinism, dspark, hooks, snapshots
from k3_sglang.cpu import on_our_platform
from k3_sglang.cpu.scheduler import fit_to_cpu
from k3_sglang.model_config import users_overrides
from k3_sglang.server_args import BACKEND
from k3_sglang.speculation.dspark import uses_dspark


def prepare_scheduler(server_args: Any) -> None:
    args = resolving_view(server_args)
    register_attention_backend(BACKEND)(MlaBackend)
    hooks.replace_linear_backend(KdaBackend)
    hooks.reject_weight_updates(str(reload_refused()))
    snapshots.keep_on_page_boundaries(args.page_size)
    snapshots.keep_prompt_ends()
    # No flag sets the convolution history's dtype, and it does not follow the model's.
    envs.SGLANG_MAMBA_CONV_DTYPE.set(args.dtype)
    if args.device == "cpu":
        fit_to_cpu(server_args)
    if args.enable_deterministic_inference:
        determinism.keep_torch_ops()
    if args.enable_deterministic_inference or on_our_platform():
        determinism.sample_without_triton()
    if args.speculative_algorithm:
        _prepare_speculation(args)


def _prepare_speculation(args: Any) -> None:
    if uses_dspark(args):
        dspark.configure_draft_with(json.dumps(users_overrides(args)))
    if args.device == "cpu":  # first, as SGLang's worker cannot be imported without it
        from k3_sglang.cpu.speculation import find_compiler, speculate_without_native_kernels

        speculate_without_native_kernels()
        if uses_dspark(args):
            from k3_sglang.cpu.dspark import fit_draft_to_cpu

            fit_draft_to_cpu()
        else:
            find_compiler()
    from k3_sglang.speculation.worker import verify_chains

    verify_chains()
