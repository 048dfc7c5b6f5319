"""The attention backends. They describe a step to the model, which runs the kernels."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.checkpoint import MambaPrefillCheckpointBuilder
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.recoverssm_metadata import (
    RecoverSSMMetadata,
    RecoverSSMPostprocessMetadata,
)
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor

from k3_kernels.kda.replay import Replay
from k3_kernels.sequences import Prefills, Sequences

# The KDA kernels can take a snapshot after any token.
SNAPSHOT_ALIGNMENT = 1


@dataclass(frozen=True)
class MlaMetadata:
    sequences: Sequences
    page_table: Tensor


@dataclass(frozen=True)
class KdaMetadata:
    sequences: Sequences
    slots: Tensor
    snapshot_after: Tensor | None = None
    snapshot_slots: Tensor | None = None


@dataclass(frozen=True, kw_only=True)
class DraftedKdaMetadata(KdaMetadata, RecoverSSMMetadata):
    """The metadata of a step with drafts. The runner commits it once it has sampled."""

    replay: Replay
    block_table: Tensor | None  # None with no prefix cache, where a request keeps one block
    block_size: int

    def commit_recoverssm_state(
        self, num_accepted_tokens: Tensor
    ) -> RecoverSSMPostprocessMetadata | None:
        rows, past = self.replay.rows, self.replay.past
        accepted = num_accepted_tokens[rows]
        if self.block_table is None:
            self.replay.commit(accepted)
            return None
        # Where a draft reached into a new block, vLLM moved the state there. The old block must
        # get the state at its end, or the final one if the accepted tokens end inside it.
        column = past // self.block_size
        to_end = (column + 1) * self.block_size - past
        moved = self.sequences.lengths[rows] > past + to_end
        after = torch.minimum(accepted, to_end) * moved
        self.replay.commit(accepted, after, self.block_table[rows, column])
        computed = self.sequences.lengths - self.sequences.query_start.diff()
        return RecoverSSMPostprocessMetadata(
            len(rows), rows, self.block_table, computed, self.block_size
        )


class _Builder(AttentionMetadataBuilder):
    """Builds a step's metadata. A decode's uses only lasting buffers, for CUDA graphs."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
    reorder_batch_threshold = 1

    def __init__(self, *args: Any) -> None:  # vLLM declares its own abstract
        super().__init__(*args)

    @staticmethod
    def _sequences(common: CommonAttentionMetadata) -> Sequences:
        count = common.num_reqs
        prefills = None
        if common.max_query_len > 1:
            new = common.query_start_loc_cpu[: count + 1].diff().tolist()
            prefills = Prefills.of(new, common.seq_lens_cpu_upper_bound[:count].tolist())
        return Sequences(
            query_start=common.query_start_loc[: count + 1],
            lengths=common.seq_lens[:count],
            num_decodes=prefills.first_row if prefills else count,
            max_query_len=common.max_query_len,
            max_length=common.max_seq_len,
            prefills=prefills,
        )


class MlaMetadataBuilder(_Builder):
    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> MlaMetadata:
        common = common_attn_metadata
        return MlaMetadata(self._sequences(common), common.block_table_tensor[: common.num_reqs])


class KdaMetadataBuilder(_Builder):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        config = self.vllm_config
        rows = max(
            config.scheduler_config.max_num_seqs,
            config.compilation_config.max_cudagraph_capture_size or 0,
        )
        self._slots = torch.zeros(rows, dtype=torch.int32, device=self.device)
        # The scheduler caches a snapshot's block on trust, so its own rules must place them.
        self._snapshots = MambaPrefillCheckpointBuilder(
            config, self.kv_cache_spec, SNAPSHOT_ALIGNMENT
        )

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, **_: Any
    ) -> KdaMetadata:
        common, count = common_attn_metadata, common_attn_metadata.num_reqs
        sequences = self._sequences(common)
        current_blocks = mamba_get_block_table_tensor(
            common.block_table_tensor[:count],
            sequences.lengths,
            self.kv_cache_spec,
            self.vllm_config.cache_config.enable_prefix_caching,
            num_speculative_blocks=0,
        )
        slots = self._slots[:count].copy_(current_blocks[:, 0])

        if sequences.num_decodes == count:
            return KdaMetadata(sequences, slots)

        after = snapshot_slots = None
        if snapshots := self._snapshots.build(common, list(range(count))):
            after, snapshot_slots = snapshots.checkpoint_offsets, snapshots.state_indices
        new = common.query_start_loc_cpu[: count + 1].diff()
        if not (drafted := self._drafted_rows(common, new)):
            return KdaMetadata(sequences, slots, after, snapshot_slots)

        replay = Replay(new.tolist(), drafted, sequences)
        caching = self.vllm_config.cache_config.enable_prefix_caching
        return DraftedKdaMetadata(
            sequences,
            slots,
            None if after is None else after.index_fill(0, replay.rows.long(), 0),
            snapshot_slots,
            replay=replay,
            block_table=common.block_table_tensor if caching else None,
            block_size=self.kv_cache_spec.block_size,
        )

    def _drafted_rows(self, common: CommonAttentionMetadata, new: Tensor) -> list[int]:
        if not self.vllm_config.num_speculative_tokens:
            return []
        return ((new > 1) & ~common.is_prefilling[: len(new)]).nonzero().flatten().tolist()


class _Backend(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.bfloat16, torch.float32]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True  # on a CPU; the engine's config refuses it elsewhere

    @staticmethod
    def get_impl_cls() -> type:
        raise NotImplementedError("k3-plugin's layers call their kernels directly")


class MlaBackend(_Backend):
    @staticmethod
    def get_name() -> str:
        return "K3_PLUGIN_MLA"

    @staticmethod
    def get_builder_cls() -> type[MlaMetadataBuilder]:
        return MlaMetadataBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


class KdaBackend(_Backend):
    @staticmethod
    def get_name() -> str:
        return "K3_PLUGIN_KDA"

    @staticmethod
    def get_builder_cls() -> type[KdaMetadataBuilder]:
        return KdaMetadataBuilder

    @classmethod
    def is_ssm(cls) -> bool:
        return True
