"""Prepares a request's images for the model in vLLM.

This replaces vLLM's own K3 processor. That one needs the checkpoint's code, drops the transparency
of an image that is passed offline, and caches an image under whatever `uuid` a client gives it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers import BatchFeature
from vllm import envs
from vllm.multimodal.inputs import MultiModalFieldConfig
from vllm.multimodal.media import MediaWithBytes
from vllm.multimodal.parse import MultiModalDataParser, ProcessorBatchItems
from vllm.multimodal.processing import (
    BaseDummyInputsBuilder,
    BaseMultiModalProcessor,
    BaseProcessingInfo,
    PromptReplacement,
)

from k3_plugin.chat.image_slots import frame_images
from k3_plugin.chat.pictures import MAX_IMAGES, MAX_PIXELS, Picture, prepare_pictures
from k3_plugin.errors import RequestError
from k3_plugin.hosts.reach import inherits
from k3_plugin.model.vision_config import MERGE
from k3_plugin.serving.vision import Vision
from k3_vllm.engine_config import read_vision


class ImageInfo(BaseProcessingInfo):
    default_mm_limits: Mapping[str, int] = {"image": MAX_IMAGES}

    @cached_property
    def vision(self) -> Vision:
        return read_vision(self.ctx.model_config)

    def get_supported_mm_limits(self) -> Mapping[str, int | None]:
        return {"image": None}

    def get_mm_max_tokens_per_item(self, seq_len: int, mm_counts: Any) -> Mapping[str, int]:
        return {"image": min(self.vision.settings.most_tokens, seq_len)}

    def get_data_parser(self) -> "PictureParser":
        return PictureParser(self)


@inherits("_parse_image_data")
class PictureParser(MultiModalDataParser):
    def __init__(self, info: ImageInfo) -> None:
        super().__init__()
        self._info = info

    def _parse_image_data(self, data: Any) -> ProcessorBatchItems:
        items = data if isinstance(data, list) else [data]
        # vLLM parses again those that its cache lacks.
        if not all(isinstance(item, Picture) for item in items):
            self._info.validate_num_items("image", len(items))
            items = prepare_pictures(
                [_as_image(item) for item in items],
                self._info.vision.settings,
                self._info.ctx.model_config.max_model_len,
                envs.VLLM_MAX_IMAGE_PIXELS or MAX_PIXELS,
            )
        return ProcessorBatchItems(items, "image")


def _as_image(item: Any) -> Image.Image:
    image = item.media if isinstance(item, MediaWithBytes) else item
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.ndim in (2, 3):
        return Image.fromarray(image)
    if not isinstance(image, Image.Image):
        raise RequestError(
            "k3-plugin needs each image itself, as a file, a Pillow image or a uint8 array. "
            "It takes no embeddings, and no uuid alone."
        )
    return image


class DummyImages(BaseDummyInputsBuilder[ImageInfo]):
    """Makes the largest square image that fits, which vLLM warms up and measures memory with."""

    def get_dummy_text(self, mm_counts: Mapping[str, int]) -> str:
        return ""

    def get_dummy_mm_data(self, seq_len: int, mm_counts: Mapping[str, int], *_: Any) -> Any:
        settings, context = self.info.vision.settings, self.info.ctx.model_config.max_model_len
        tokens = min(settings.most_tokens, context - 1)
        side = int(tokens**0.5) * MERGE * settings.patch_size
        picture = prepare_pictures([Image.new("RGB", (side, side))], settings, context)
        return {"image": picture * mm_counts.get("image", 0)}


@inherits(
    "_get_mm_hashes", "_apply_hf_processor_main", "_get_mm_fields_config", "_get_prompt_updates"
)
class ImageProcessor(BaseMultiModalProcessor[ImageInfo]):
    requires_tokenizer = False

    def get_dummy_inputs(self, seq_len: int, mm_counts: Mapping[str, int], mm_options: Any) -> Any:
        inputs = super().get_dummy_inputs(seq_len, mm_counts, mm_options)
        return replace(inputs, prompt=[self._pad] * mm_counts.get("image", 0))

    def apply(self, inputs: Any, timing_ctx: Any) -> Any:
        if pictures := _pictures(inputs.mm_data_items):
            vocabulary = getattr(self.info.ctx.tokenizer, "vocabulary", None)
            sizes = [picture.size for picture in pictures]
            prompt = frame_images(inputs.prompt, sizes, self._pad, vocabulary)
            inputs = replace(inputs, prompt=prompt)
        return super().apply(inputs, timing_ctx)

    def _get_mm_hashes(self, inputs: Any) -> dict[str, list[str]]:
        digests = [picture.digest.hex() for picture in _pictures(inputs.mm_data_items)]
        return dict.fromkeys(inputs.mm_data_items, digests)

    def _apply_hf_processor_main(self, mm_items: Any, hf_kwargs: Any) -> BatchFeature:
        if not (pictures := _pictures(mm_items)):
            return BatchFeature()
        patches = torch.cat([picture.patches for picture in pictures])
        return BatchFeature({"patches": patches, "grids": torch.tensor([p.grid for p in pictures])})

    def _get_mm_fields_config(self, hf_inputs: BatchFeature, _: Any) -> Mapping[str, Any]:
        grids = hf_inputs.get("grids", torch.empty(0, 2))
        return {
            "patches": MultiModalFieldConfig.flat_from_sizes("image", grids.prod(-1)),
            "grids": MultiModalFieldConfig.batched("image", keep_on_cpu=True),
        }

    def _get_prompt_updates(
        self, mm_items: Any, hf_processor_mm_kwargs: Any, out_mm_kwargs: Any
    ) -> Sequence[PromptReplacement]:
        pads = [[self._pad] * picture.tokens for picture in _pictures(mm_items)]
        return [PromptReplacement("image", [self._pad], pads.__getitem__)]

    @property
    def _pad(self) -> int:
        return self.info.vision.config.pad_token


def _pictures(mm_items: Any) -> list[Picture]:
    return mm_items["image"].get_all() if "image" in mm_items else []
