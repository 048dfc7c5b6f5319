"""The model classes that vLLM builds. They translate, and hold no maths."""

from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.utils import get_pp_indices
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.model_executor.models.interfaces import (
    HasInnerState,
    IsHybrid,
    SupportsEagle3,
    SupportsMultiModal,
    SupportsPP,
    SupportsReplaySSM,
)
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.platforms import current_platform
from vllm.sequence import IntermediateTensors
from vllm.v1.core.kv_cache_planning import get_kv_cache_groups

from k3_plugin.chat.segments import MEDIA_PAD
from k3_plugin.hosts.draft_head import SharedHead
from k3_plugin.model.parallel import Collectives, GroupRank, Placement
from k3_plugin.model.stack import K3Model
from k3_plugin.model.step import Residual
from k3_plugin.model.taps import Taps
from k3_plugin.serving.loading import load_rank, reload_refused
from k3_plugin.serving.ranks import connect
from k3_vllm import compat, logger
from k3_vllm.cache_layers import (
    Shapes,
    VllmStep,
    declare_cache_layers,
    kda_state_dtypes,
    kda_state_shapes,
)
from k3_vllm.draft_pages import Layers, fit_draft_pages
from k3_vllm.images import DummyImages, ImageInfo, ImageProcessor
from k3_vllm.plan import read_plan, stored_model


class KimiLinearForCausalLM(
    nn.Module, HasInnerState, IsHybrid, SupportsEagle3, SupportsPP, SupportsReplaySSM
):
    core: K3Model
    encode_image: Any
    step_metadata: Any  # the last step's, by layer
    tapped_layers: Sequence[int] = ()  # those whose outputs a draft reads

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.model_config, self.plan = vllm_config.model_config, read_plan(vllm_config)
        self.k3_config = config = self.plan.model.config
        self.device = torch.get_default_device()
        stage, tensor = get_pp_group(), get_tp_group()
        self.placement = Placement(
            layers=range(*get_pp_indices(config.num_layers, stage.rank_in_group, stage.world_size)),
            tensor=GroupRank(tensor.rank_in_group, tensor.world_size),
            expert_groups=self.plan.host.expert_groups,
        )
        self._mixes_taps = envs.VLLM_KIMI_K3_AUX_ATTN_RES_STREAM
        self.cache_layers = declare_cache_layers(vllm_config, config, self.placement.layers)
        if (
            vllm_config.speculative_config
            and not current_platform.uses_standalone_cpu_model_runner()
        ):
            compat.mark_padded_prompts()

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Maps the checkpoint itself. vLLM's stream, which would read it all, is never started."""
        if hasattr(self, "core"):
            raise reload_refused()
        tensor = get_tp_group()
        hosts_own = Collectives(tensor.all_reduce, tensor.all_gather)
        self.collectives = connect(self.plan, hosts_own, tensor.cpu_group, logger)
        self.core, self.encode_image = load_rank(
            self.plan,
            self.placement,
            self.device,
            self.collectives,
            logger,
            images=self.model_config.supports_multimodal_inputs,
        )

    def embed_input_ids(self, input_ids: Tensor) -> Tensor:
        return self.core.embed(input_ids)

    def forward(
        self,
        input_ids: Tensor | None,
        positions: Tensor,
        intermediate_tensors: IntermediateTensors | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor | IntermediateTensors | tuple[Tensor, list[Tensor]]:
        inputs: Tensor | Residual
        if intermediate_tensors is not None and not self.core.is_first:
            inputs = Residual(**intermediate_tensors.tensors)
        elif inputs_embeds is not None:
            inputs = inputs_embeds.clone()
        else:
            assert input_ids is not None
            inputs = self.core.embed(input_ids)

        metadata = self.step_metadata = get_forward_context().attn_metadata
        step = VllmStep(self.cache_layers, metadata) if metadata else None
        taps = Taps(self.tapped_layers, mixed=self._mixes_taps)
        outputs = self.core(inputs, step, taps)
        if isinstance(outputs, Residual):
            return IntermediateTensors(outputs._asdict())
        return (outputs, taps.states) if taps.states else outputs

    def set_aux_hidden_state_layers(self, layers: tuple[int, ...]) -> None:
        self.tapped_layers = [layer - 1 for layer in layers]  # vLLM's 0 is the embedding

    @property
    def model(self) -> SimpleNamespace:
        """Holds the embedding where vLLM's drafts look for it."""
        return SimpleNamespace(embed_tokens=self.core.embed)

    @property
    def lm_head(self) -> SharedHead:
        return SharedHead(self.core)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        return self.core.head(hidden_states)

    def make_empty_intermediate_tensors(
        self, batch_size: int, dtype: torch.dtype, device: torch.device
    ) -> IntermediateTensors:
        width = self.k3_config.hidden_size
        entries = self.k3_config.banked_before(self.placement.layers.start)
        empty = Residual(
            torch.zeros(batch_size, width, dtype=dtype, device=device),
            torch.zeros(batch_size, entries, width, dtype=dtype, device=device),
        )
        return IntermediateTensors(empty._asdict())

    @classmethod
    def get_kv_cache_groups(cls, vllm_config: VllmConfig, layer_configs: Layers) -> list[Any]:
        return get_kv_cache_groups(vllm_config, fit_draft_pages(vllm_config, layer_configs))

    @classmethod
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Shapes:
        return kda_state_shapes(vllm_config, stored_model(vllm_config.model_config).config)

    @classmethod
    def get_mamba_state_dtype_from_config(cls, vllm_config: VllmConfig) -> tuple[torch.dtype, ...]:
        return kda_state_dtypes(vllm_config)

    @classmethod
    def get_mamba_state_copy_func(cls) -> tuple[Any, ...]:
        return MambaStateCopyFuncCalculator.kda_state_copy_func()


@MULTIMODAL_REGISTRY.register_processor(ImageProcessor, info=ImageInfo, dummy_inputs=DummyImages)
class KimiK3ForConditionalGeneration(KimiLinearForCausalLM, SupportsMultiModal):
    @classmethod
    def get_placeholder_str(cls, modality: str, i: int) -> str:
        return MEDIA_PAD

    def get_language_model(self) -> nn.Module:
        return self

    def embed_multimodal(self, *, patches: Tensor, grids: Tensor) -> list[Tensor]:
        images = patches.split(grids.prod(-1).tolist())
        return list(map(self.encode_image, images, grids.tolist()))

    def embed_input_ids(
        self,
        input_ids: Tensor,
        multimodal_embeddings: Sequence[Tensor] | None = None,
        *,
        is_multimodal: Tensor | None = None,
    ) -> Tensor:
        rows = self.core.embed(input_ids)
        if multimodal_embeddings is not None and len(multimodal_embeddings):
            rows[is_multimodal] = torch.cat(list(multimodal_embeddings))
        return rows


class KimiK31ForConditionalGeneration(KimiK3ForConditionalGeneration):
    """Serves K3.1. It needs no code here, as the model reads the indexer from the config."""
