"""The model classes that vLLM builds. They translate, and hold no maths."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.utils import get_pp_indices
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateCopyFuncCalculator
from vllm.model_executor.models.interfaces import (
    HasInnerState,
    IsHybrid,
    SupportsMultiModal,
    SupportsPP,
)
from vllm.multimodal import MULTIMODAL_REGISTRY
from vllm.sequence import IntermediateTensors

from k3_plugin.chat.segments import MEDIA_PAD
from k3_plugin.checkpoint.folder import locate
from k3_plugin.errors import K3Error
from k3_plugin.model.parallel import Collectives, GroupRank, Placement
from k3_plugin.model.stack import K3Model
from k3_plugin.model.step import Residual
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.selection import choose_kernels, choose_model
from k3_plugin.serving.settings import Settings
from k3_plugin.serving.vision import load_image_encoder
from k3_vllm import logger
from k3_vllm.cache_layers import (
    Shapes,
    VllmStep,
    declare_cache_layers,
    kda_state_dtypes,
    kda_state_shapes,
)
from k3_vllm.engine_config import expert_groups, read_config, read_numerics, read_vision
from k3_vllm.images import DummyImages, ImageInfo, ImageProcessor


class KimiLinearForCausalLM(nn.Module, HasInnerState, IsHybrid, SupportsPP):
    core: K3Model

    def __init__(self, *, vllm_config: VllmConfig, prefix: str = "") -> None:
        super().__init__()
        self.vllm_config = vllm_config
        self.k3_config = config = read_config(vllm_config.model_config)
        self.device = torch.get_default_device()
        stage, tensor = get_pp_group(), get_tp_group()
        self.placement = Placement(
            layers=range(*get_pp_indices(config.num_layers, stage.rank_in_group, stage.world_size)),
            tensor=GroupRank(tensor.rank_in_group, tensor.world_size),
            expert_groups=expert_groups(vllm_config),
        )
        self.cache_layers = declare_cache_layers(vllm_config, config, self.placement.layers)

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Maps the checkpoint itself. vLLM's stream, which would read it all, is never started."""
        if hasattr(self, "core"):
            raise K3Error("k3-plugin cannot replace its weights while it runs. Restart the engine.")
        model_config, settings = self.vllm_config.model_config, Settings.from_environment()
        selection = choose_kernels(settings.kernels, self.device)
        self.folder = locate(
            model_config.model,
            model_config.revision,
            self.vllm_config.load_config.download_dir,
            model_config.hf_token,
        )
        tensor, numerics = get_tp_group(), read_numerics()
        self.core = load_model(
            self.folder,
            self.k3_config,
            selection.kernels,
            self.device,
            model_config.dtype,
            self.placement,
            Collectives(tensor.all_reduce, tensor.all_gather),
            numerics,
        )
        selection.announce(
            logger, type(self).__name__, choose_model(settings.plugin, self.device.type), numerics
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
    ) -> Tensor | IntermediateTensors:
        inputs: Tensor | Residual
        if intermediate_tensors is not None and not self.core.is_first:
            inputs = Residual(**intermediate_tensors.tensors)
        elif inputs_embeds is not None:
            inputs = inputs_embeds.clone()
        else:
            assert input_ids is not None
            inputs = self.core.embed(input_ids)

        metadata = get_forward_context().attn_metadata
        outputs = self.core(inputs, VllmStep(self.cache_layers, metadata) if metadata else None)
        return IntermediateTensors(outputs._asdict()) if isinstance(outputs, Residual) else outputs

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
    def get_mamba_state_shape_from_config(cls, vllm_config: VllmConfig) -> Shapes:
        return kda_state_shapes(vllm_config, read_config(vllm_config.model_config))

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

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        super().load_weights(weights)
        model_config = self.vllm_config.model_config
        if model_config.supports_multimodal_inputs and self.core.is_first:
            config = read_vision(model_config).config
            self.encode_image = load_image_encoder(self.folder, config, self.core)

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
    """Its indexer follows from the config."""
