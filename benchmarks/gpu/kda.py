"""Compares KDA kernels. A peer marked "core" leaves out the convolution and the gated norm."""

from collections.abc import Sequence
from copy import deepcopy
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu import peers
from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import EPS, LOWER_BOUND, KdaStep, Workloads
from k3_kernels.kda.triton import kda

_FLA_OPTIONS = {
    "use_qk_l2norm_in_kernel": True,
    "use_gate_in_kernel": True,
    "use_beta_sigmoid_in_kernel": True,
    "lower_bound": LOWER_BOUND,
    "state_v_first": True,
    "output_final_state": True,
}


def prefill(make: Workloads, count: int, length: int, swept: bool = False) -> Case:
    step = make.kda([length] * count, past=0)
    step.cache.history.zero_()
    inputs, weights, starts = step.inputs, step.weights, step.sequences.query_start
    decay, gate = _by_head(step, [inputs.decay, inputs.gate])
    beta = inputs.beta[None]

    def fla_kernel() -> partial[tuple[Tensor, Tensor]]:
        settings = {"A_log": weights.a_log, "dt_bias": weights.dt_bias, "cu_seqlens": starts}
        kernel = peers.fla("ops.kda").chunk_kda
        return partial(kernel, g=decay, beta=beta, safe_gate=True, **settings, **_FLA_OPTIONS)

    def fla_core() -> Trial:
        kernel, qkv = fla_kernel(), _convolved(step)
        return Trial(lambda: kernel(*qkv)[0], partial(_gated_norm, step))

    def fla_whole() -> Trial:
        kernel, convolve = fla_kernel(), peers.fla("modules.causal_conv1d").causal_conv1d
        norm = peers.fla("modules.norm.fused_norm_gate").rms_norm_gated
        taps = [part.T.contiguous() for part in weights.conv.chunk(3, dim=1)]

        def run() -> Tensor:
            qkv = [
                convolve(x[None], weight, activation="silu", cu_seqlens=starts)[0]
                for x, weight in zip(inputs[:3], taps, strict=True)
            ]
            read = kernel(*_by_head(step, qkv))[0]
            return norm(read, gate, weights.norm_weight, None, "sigmoid", eps=EPS)

        return Trial(run)

    def vllm_core() -> Trial:
        kernel = partial(
            peers.vllm("third_party.kda.chunk").chunk_kda_with_fused_gate,
            initial_state=torch.zeros_like(step.cache.state[1:]),
            output_final_state=True,
            lower_bound=LOWER_BOUND,
            cu_seqlens=starts,
        )
        # Its L2 norm is launched through the host's warm-up code, so it is spared that too.
        q, k, v = _convolved(step)
        q, k = (F.normalize(x.float(), dim=-1).to(x.dtype) for x in (q, k))
        arguments = (q, k, v, decay, beta, weights.a_log, weights.dt_bias)
        return Trial(lambda: kernel(*arguments)[0], partial(_gated_norm, step))

    return Case(
        f"KDA prefill, {count} x {length} tokens, {len(weights.a_log)} heads",
        partial(_ours, step),
        {"fla core": fla_core, "fla": fla_whole, "vLLM core": vllm_core},
        bytes_moved=sum(x.nbytes for x in inputs) + inputs.v.nbytes + step.cache.state[1:].nbytes,
        swept=("kda_prepare", "kda_scan") if swept else (),
    )


def decode(make: Workloads, count: int) -> Case:
    step = make.kda([1] * count, past=100)
    weights, cache, starts = step.weights, step.cache, step.sequences.query_start
    inputs = (*_convolved(step), *_by_head(step, [step.inputs.decay]), step.inputs.beta[None])
    arguments = (*inputs, weights.a_log, weights.dt_bias)

    def fla_core() -> Trial:
        settings = {"initial_state": cache.state[1:].clone(), "cu_seqlens": starts}
        kernel = partial(peers.fla("ops.kda").fused_recurrent_kda, **settings, **_FLA_OPTIONS)
        return Trial(lambda: kernel(*arguments)[0], partial(_gated_norm, step))

    def vllm_core() -> Trial:
        kernel = peers.vllm("third_party.kda.fused_recurrent").fused_recurrent_kda_packed_decode
        packed = torch.cat([x[0].flatten(1) for x in inputs[:3]], dim=1)
        rest = (*arguments[3:], LOWER_BOUND, cache.state.clone(), cache.slots)
        return Trial(lambda: kernel(packed, *rest)[0], partial(_gated_norm, step))

    return Case(
        f"KDA decode, batch {count}, {len(weights.a_log)} heads",
        partial(_ours, step),
        {"fla core": fla_core, "vLLM core": vllm_core},
        bytes_moved=2 * cache.state[1:].nbytes,
        in_graph=True,
        swept=("kda_decode",),
    )


def _ours(step: KdaStep) -> Trial:
    return Trial(partial(kda, *step._replace(cache=deepcopy(step.cache))))


def _by_head(step: KdaStep, parts: Sequence[Tensor]) -> list[Tensor]:
    return [part.view(1, *step.inputs.beta.shape, -1) for part in parts]


def _convolved(step: KdaStep) -> list[Tensor]:
    """q, k and v as [1, T, H, size], for sequences of one length."""
    history, conv = step.cache.history[1:], step.weights.conv
    raw = torch.cat(step.inputs[:3], dim=1).unflatten(0, (len(history), -1))
    window = torch.cat([history, raw], dim=1).float()
    mixed = F.silu(F.conv1d(window.mT, conv.T[:, None], groups=conv.shape[1]).mT).to(raw.dtype)
    return _by_head(step, [part.contiguous() for part in mixed.chunk(3, dim=2)])


def _gated_norm(step: KdaStep, read: Tensor) -> Tensor:
    normed = F.rms_norm(read.float(), read.shape[-1:], step.weights.norm_weight, EPS)
    return normed.reshape(step.inputs.gate.shape) * step.inputs.gate.float().sigmoid()
