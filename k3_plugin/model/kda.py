"""A Kimi Delta Attention layer."""

import torch
from torch import Tensor

from k3_kernels.kda import KdaInputs, KdaWeights
from k3_kernels.recording import in_python
from k3_plugin.model.source import Source
from k3_plugin.model.step import Step


class Kda:
    def __init__(self, source: Source, layer: int) -> None:
        config = source.config.kda
        self.layer = layer
        self.attend, self.scratch = source.kernels.kda, source.kernels.scratch
        first_gate = "g_proj" if config.full_rank_gate else "g_a_proj"
        self.project = source.linears(
            "q_proj", "k_proj", "v_proj", first_gate, "f_a_proj", "b_proj"
        )
        self.widen_decay = source.linear("f_b_proj")
        self.widen_gate = None if config.full_rank_gate else source.linear("g_b_proj")
        self.output = source.linear("o_proj")
        self.all_reduce = source.collectives.all_reduce

        conv = torch.cat([source.fp32(f"{part}_conv1d.weight") for part in "qkv"])
        self.weights = KdaWeights(
            conv=conv.flatten(1).T.contiguous(),
            a_log=source.fp32("A_log"),
            dt_bias=source.fp32("dt_bias"),
            norm_weight=source.fp32("o_norm.weight"),
            lower_bound=config.decay_lower_bound,
            eps=source.config.eps,
        )

    def __call__(self, x: Tensor, step: Step | None) -> Tensor:
        q, k, v, gate, decay, beta = self.project(x)
        if self.widen_gate:
            gate = self.widen_gate(gate)
        inputs = KdaInputs(q, k, v, self.widen_decay(decay), beta, gate)
        if step is None:
            heads = torch.zeros_like(v)
            x.new_empty(self.scratch.kda(inputs), dtype=torch.uint8)
        elif step.replay(self.layer):
            heads = self._verify_drafts(step, *inputs)
        else:
            heads = self.attend(inputs, self.weights, step.kda_cache(self.layer), step.sequences)
        return self.all_reduce(self.output(heads))

    @in_python
    def _verify_drafts(self, step: Step, *inputs: Tensor) -> Tensor:
        replay, cache = step.replay(self.layer), step.kda_cache(self.layer)
        assert replay
        return replay.verify(self.attend, KdaInputs(*inputs), self.weights, cache, step.sequences)
