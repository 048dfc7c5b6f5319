"""The attention backends. They describe a step to the model, which runs the kernels.

Under a CUDA graph, a batch's tensors are views of SGLang's lasting input buffers, and all that is
derived from them in `init_forward_metadata_in_graph` is replayed with the graph. Nothing here reads
a value back from the device. Capture has never run on a GPU.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor

from k3_kernels.kda import KdaCache
from k3_kernels.kda.replay import Replay
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Prefills, Sequences


class MlaMetadata(NamedTuple):
    sequences: Sequences
    page_table: Tensor


class KdaMetadata(NamedTuple):
    slots: Tensor
    snapshot_after: Tensor | None = None
    snapshot_slots: Tensor | None = None


class MlaBackend(AttentionBackend):
    forward_metadata: MlaMetadata

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids
        self.page_size = runner.page_size
        self.context_length = runner.model_config.context_len

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        sequences = _sequences(forward_batch, _longest(forward_batch))
        self.forward_metadata = MlaMetadata(sequences, self._page_table(forward_batch))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        table = self.req_to_token_pool.req_to_token
        self._graph_table = table.new_zeros(max_bs, -(-self.context_length // self.page_size))

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """Pads a graph's batch with sequences of length 0, which the kernels skip."""
        return 0

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        """Fills the page table. Inside a graph, that would copy the whole context's pages."""
        table = self._page_table(forward_batch)
        self._graph_table[: len(table), : table.shape[1]] = table

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        self.forward_metadata = MlaMetadata(
            _sequences(forward_batch, self.context_length),
            self._graph_table[: forward_batch.batch_size],
        )

    def cache(self, layer: int) -> MlaCache:
        rows = self.kv_layers.read(layer).key()  # waits for a layer that HiCache is loading back
        pages = rows.view(-1, self.page_size, rows.shape[-1])
        return MlaCache(pages, self.forward_metadata.page_table)

    def _page_table(self, batch: ForwardBatch) -> Tensor:
        first_slots = self.req_to_token_pool.req_to_token[:, : _longest(batch) : self.page_size]
        return first_slots[batch.req_pool_indices] // self.page_size


class KdaBackend(MambaAttnBackendBase):
    """Gives KDA its slots, and says where the kernels must write the radix cache's snapshots."""

    forward_metadata: KdaMetadata
    replay: Replay | None = None

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        slots = self.req_to_token_pool.get_mamba_indices(forward_batch.req_pool_indices).int()
        wanted, self.replay = forward_batch.mamba_track_mask, None
        if forward_batch.forward_mode.is_target_verify():
            new, wanted = _chain_lengths(forward_batch), None
            sequences = _sequences(forward_batch, _longest(forward_batch))
            self.replay = Replay(new, range(len(new)), sequences)
        if wanted is None:
            self.forward_metadata = KdaMetadata(slots)
            return
        decoding = forward_batch.forward_mode.is_decode()
        after = wanted if decoding else forward_batch.mamba_track_aligned_lens() * wanted
        self.forward_metadata = KdaMetadata(
            slots, after.int(), forward_batch.mamba_track_indices.int()
        )

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        """Allocates nothing: SGLang's input buffers are all that a replay needs."""

    def init_forward_metadata_out_graph(
        self, forward_batch: ForwardBatch, in_capture: bool = False
    ) -> None:
        """Does nothing: the batch that a replay passes here lacks the snapshot mask."""

    def init_forward_metadata_in_graph(self, forward_batch: ForwardBatch) -> None:
        self.init_forward_metadata(forward_batch)

    def forward_state_slots(self, num_requests: int, track_ids: Tensor | None) -> None:
        """Gives SGLang's DSpark worker no slots to hand back: the replay has its own."""

    def commit(
        self, last_accepted: Tensor, snapshot_at: Tensor | None, snapshot_slots: Tensor | None
    ) -> None:
        """Keeps a verified step's accepted tokens. Places count from 0, and -1 means none."""
        assert self.replay
        if snapshot_at is None or snapshot_slots is None:
            self.replay.commit(last_accepted + 1)
        else:
            after = (snapshot_at + 1) * (snapshot_slots >= 0)
            self.replay.commit(last_accepted + 1, after, snapshot_slots)

    def cache(self, layer: int) -> KdaCache:
        self.state_layer(layer)  # waits for a layer that HiCache is loading back
        pools = self._pools_of(layer)
        return KdaCache(pools.conv[0], pools.temporal, *self.forward_metadata)

    @cached_property
    def _pools_of(self) -> Callable[[int], Any]:
        """Slices each layer's pools once. For 69 layers, that is a tenth of a step's overhead."""
        return cache(self.state_layer_cache)


@dataclass(frozen=True)
class SglangStep:
    """Presents the two backends as the model's `Step`."""

    mla: MlaBackend
    kda: KdaBackend

    @property
    def sequences(self) -> Sequences:
        return self.mla.forward_metadata.sequences

    def kda_cache(self, layer: int) -> KdaCache:
        return self.kda.cache(layer)

    def replay(self, layer: int) -> Replay | None:
        return self.kda.replay

    def mla_cache(self, layer: int) -> MlaCache:
        return self.mla.cache(layer)


def _chain_lengths(batch: ForwardBatch) -> list[int]:
    """Counts each request's tokens in a step that verifies. Only n-gram drafts may be short."""
    drafts = batch.spec_info
    return getattr(drafts, "chain_lengths", [drafts.draft_token_num] * batch.batch_size)


def _longest(batch: ForwardBatch) -> int:
    """Bounds the sequences' lengths. In a step that verifies drafts, SGLang's leave them out."""
    drafted = batch.spec_info.draft_token_num if batch.forward_mode.is_target_verify() else 0
    return int(batch.seq_lens_cpu.max()) + drafted


def _sequences(batch: ForwardBatch, max_length: int) -> Sequences:
    count, lengths = batch.batch_size, batch.seq_lens.int()
    if batch.forward_mode.is_decode():
        starts = torch.arange(count + 1, dtype=torch.int32, device=lengths.device)
        return Sequences(starts, lengths, count, 1, max_length)
    if batch.forward_mode.is_target_verify():
        new = _chain_lengths(batch)
        starts = torch.tensor([0, *accumulate(new)], dtype=torch.int32)
        starts = starts.to(lengths.device, non_blocking=True)
        return Sequences(starts, lengths + starts.diff(), 0, max(new), max_length)
    # A mixed batch has its decodes last, so none of them counts as leading.
    starts = F.pad(batch.extend_seq_lens.cumsum(0, dtype=torch.int32), (1, 0))
    new = batch.extend_seq_lens_cpu
    prefills = Prefills.of(new, batch.seq_lens_cpu.tolist())
    return Sequences(starts, lengths, 0, max(new), max_length, prefills)
