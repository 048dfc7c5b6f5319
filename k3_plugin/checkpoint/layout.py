"""Lists the tensors that a config calls for, with their shapes and the slice that a rank loads.

Names are those of the checkpoint, less the prefix that `naming.py` removes. A packed weight is
listed once, with the name and shape that it would have unpacked.
"""

import math
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

import torch

from k3_kernels.formats import Format, Part
from k3_plugin.model.config import K3Config, MoeConfig
from k3_plugin.model.parallel import GroupRank, Placement

ROWS, COLUMNS = 0, 1
FLOATS = (torch.bfloat16, torch.float32, torch.float16)
# The endings of the names that the released files do not store in bf16.
STORED_IN_FP32 = ("A_log", "dt_bias", "conv1d.weight", "o_norm.weight", "correction_bias")


class TensorSlice(NamedTuple):
    """The slice of a stored tensor that one rank loads: the indices `span` along axis `dim`."""

    shape: tuple[int, ...]
    dim: int
    span: range
    format: Format | None = None

    @property
    def held(self) -> int:
        """The number of values in the slice."""
        return math.prod(self.shape) // self.shape[self.dim] * len(self.span)

    @property
    def extent(self) -> tuple[range, range]:
        """The rows and the columns of a matrix that the slice holds."""
        rows, columns = map(range, self.shape)
        return (self.span, columns) if self.dim == ROWS else (rows, self.span)

    @property
    def stored_bytes(self) -> int:
        """The size of the slice. One that is not packed counts as bf16."""
        if self.format is None:
            return 2 * self.held
        return self.format.nbytes(*map(len, self.extent))


NamedSlices = Iterator[tuple[str, TensorSlice]]


def tensor_slices(config: K3Config, placement: Placement | None = None) -> dict[str, TensorSlice]:
    """Lists, by tensor name, the slices that one rank loads: by default, the whole model."""
    placement = placement or Placement(range(config.num_layers))
    slices = dict(_with_formats(config, _ends(config, placement)))
    for layer in placement.layers:
        named = _under(f"layers.{layer}", _layer(config, placement, layer))
        slices.update(_with_formats(config, named))
        if moe := config.moe_at(layer):
            slices.update(_experts(config, moe, placement, layer))
    return slices


def stored_tensors(slices: Mapping[str, TensorSlice]) -> dict[str, Part]:
    """Lists the whole tensors in which the files keep these weights."""

    @cache
    def parts(shape: tuple[int, ...], format: Format | None) -> dict[str, Part]:
        if format is None:
            return {"": Part(shape, FLOATS)}
        return {f"_{suffix}": part for suffix, part in format.parts(*shape).items()}

    return {
        name + ending: part
        for name, taken in slices.items()
        for ending, part in parts(taken.shape, taken.format).items()
    }


def _with_formats(config: K3Config, slices: NamedSlices) -> NamedSlices:
    for name, taken in slices:
        if len(taken.shape) == 2:
            module = name.removesuffix(".weight")
            taken = taken._replace(format=config.quantization.expected_format(module))
        yield name, taken


def _whole(*shape: int) -> TensorSlice:
    return TensorSlice(shape, ROWS, range(shape[0]))


def _split(rank: GroupRank, dim: int, *shape: int) -> TensorSlice:
    return TensorSlice(shape, dim, rank.of(shape[dim]))


def _common(placement: Placement, rows: int, columns: int) -> TensorSlice:
    return _split(placement.common(rows), ROWS, rows, columns)


def _under(prefix: str, slices: NamedSlices) -> NamedSlices:
    return ((f"{prefix}.{name}", taken) for name, taken in slices)


def _ends(config: K3Config, placement: Placement) -> NamedSlices:
    vocabulary = _split(placement.tensor, ROWS, config.vocab_size, config.hidden_size)
    if placement.layers.start == 0:
        yield "embed_tokens.weight", vocabulary
    if placement.layers.stop == config.num_layers:
        yield from _site(config, "output_attn_res", "norm")
        yield "embed_tokens.weight" if config.tied_head else "lm_head.weight", vocabulary


def _site(config: K3Config, site: str, norm: str) -> NamedSlices:
    yield f"{norm}.weight", _whole(config.hidden_size)
    if config.residual_block_size:
        yield f"{site}_norm.weight", _whole(config.hidden_size)
        yield f"{site}_proj.weight", _whole(1, config.hidden_size)


def _layer(config: K3Config, placement: Placement, layer: int) -> NamedSlices:
    yield from _site(config, "self_attention_res", "input_layernorm")
    yield from _site(config, "mlp_res", "post_attention_layernorm")
    is_kda = layer in config.kda_layers
    attention = _kda(config, placement.tensor) if is_kda else _mla(config, placement)
    yield from _under("self_attn", attention)
    if moe := config.moe_at(layer):
        yield from _under("block_sparse_moe", _moe(config.hidden_size, moe, placement))
    else:
        yield from _under("mlp", _mlp(config.hidden_size, config.dense_size, placement.tensor))


def _kda(config: K3Config, rank: GroupRank) -> NamedSlices:
    kda, hidden = config.kda, config.hidden_size
    width = kda.heads * kda.head_size
    for name in "qkv":
        yield f"{name}_proj.weight", _split(rank, ROWS, width, hidden)
        yield f"{name}_conv1d.weight", _split(rank, ROWS, width, 1, kda.conv_taps)
    for name in "f" if kda.full_rank_gate else "fg":
        yield f"{name}_a_proj.weight", _whole(kda.head_size, hidden)
        yield f"{name}_b_proj.weight", _split(rank, ROWS, width, kda.head_size)
    if kda.full_rank_gate:
        yield "g_proj.weight", _split(rank, ROWS, width, hidden)
    yield "b_proj.weight", _split(rank, ROWS, kda.heads, hidden)
    yield "A_log", _split(rank, ROWS, kda.heads)
    yield "dt_bias", _split(rank, ROWS, width)
    yield "o_norm.weight", _whole(kda.head_size)
    yield "o_proj.weight", _split(rank, COLUMNS, hidden, width)


def _mla(config: K3Config, placement: Placement) -> NamedSlices:
    mla, hidden, rank = config.mla, config.hidden_size, placement.tensor
    queries, values = mla.heads * (mla.nope_size + mla.rope_size), mla.heads * mla.value_size
    if mla.query_rank:
        yield "q_a_proj.weight", _common(placement, mla.query_rank, hidden)
        yield "q_a_layernorm.weight", _whole(mla.query_rank)
        yield "q_b_proj.weight", _split(rank, ROWS, queries, mla.query_rank)
    else:
        yield "q_proj.weight", _split(rank, ROWS, queries, hidden)
    yield "kv_a_proj_with_mqa.weight", _common(placement, mla.latent_width, hidden)
    yield "kv_a_layernorm.weight", _whole(mla.latent_rank)
    yield (
        "kv_b_proj.weight",
        _split(rank, ROWS, mla.heads * mla.nope_size + values, mla.latent_rank),
    )
    if mla.gated:
        yield "g_proj.weight", _split(rank, ROWS, values, hidden)
    yield "o_proj.weight", _split(rank, COLUMNS, hidden, values)
    if (indexer := mla.indexer) and mla.query_rank:
        yield "indexer.wq_b.weight", _whole(indexer.heads * indexer.head_size, mla.query_rank)
        yield "indexer.wk.weight", _whole(indexer.head_size, hidden)
        yield "indexer.weights_proj.weight", _whole(indexer.heads, hidden)
        yield "indexer.k_norm.weight", _whole(indexer.head_size)
        yield "indexer.k_norm.bias", _whole(indexer.head_size)


def _mlp(hidden: int, inner: int, rank: GroupRank) -> NamedSlices:
    yield "gate_proj.weight", _split(rank, ROWS, inner, hidden)
    yield "up_proj.weight", _split(rank, ROWS, inner, hidden)
    yield "down_proj.weight", _split(rank, COLUMNS, hidden, inner)


def _moe(hidden: int, moe: MoeConfig, placement: Placement) -> NamedSlices:
    yield "gate.weight", _whole(moe.experts, hidden)
    yield "gate.e_score_correction_bias", _whole(moe.experts)
    if moe.shared_experts:
        inner = moe.shared_experts * moe.inner_size
        yield from _under("shared_experts", _mlp(hidden, inner, placement.tensor))
    if moe.latent_size:
        yield "routed_expert_down_proj.weight", _common(placement, moe.latent_size, hidden)
        yield "routed_expert_up_proj.weight", _common(placement, hidden, moe.latent_size)
        if moe.latent_norm:
            yield "routed_expert_norm.weight", _whole(moe.latent_size)


def _experts(config: K3Config, moe: MoeConfig, placement: Placement, layer: int) -> NamedSlices:
    width, inner = moe.latent_size or config.hidden_size, moe.inner_size
    rank, (gate, up, down) = placement.inside_expert, config.expert_formats(layer)
    one_expert = {
        "w1": _split(rank, ROWS, inner, width)._replace(format=gate),
        "w3": _split(rank, ROWS, inner, width)._replace(format=up),
        "w2": _split(rank, COLUMNS, width, inner)._replace(format=down),
    }
    for expert in placement.experts.share_of(moe.experts):
        for name, taken in one_expert.items():
            yield f"layers.{layer}.block_sparse_moe.experts.{expert}.{name}.weight", taken
