"""Prepares a request's images for SGLang's scheduler.

This replaces SGLang's own K3 processor, which needs the checkpoint's code, and resizes on a GPU.
"""

import asyncio
from collections.abc import Sequence
from typing import Any

from PIL import Image
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.multimodal.cache.prefix_identity import supports_causal_media_architectures
from sglang.srt.multimodal.media_io import get_image_bytes
from sglang.srt.multimodal.processors.base_processor import BaseMultimodalProcessor

from k3_plugin.chat.image_slots import frame_images
from k3_plugin.chat.pictures import MAX_IMAGES, prepare_pictures
from k3_plugin.errors import RequestError
from k3_plugin.serving.vision import Vision
from k3_sglang.model_config import stored_model


class ImageProcessor(BaseMultimodalProcessor):
    prefer_tokenized_input = True
    gpu_image_decode = False

    def __init__(self, hf_config: Any, server_args: Any, tokenizer: Any, *args: Any, **kwargs: Any):
        super().__init__(hf_config, server_args, tokenizer, *args, **kwargs)
        arguments = resolving_view(server_args)
        model = stored_model(arguments)
        self.vision = Vision.read(model.folder, model.raw_config)
        self.vocabulary = getattr(tokenizer, "vocabulary", None)
        self.context = model_config_of(server_args).context_len
        self.max_images = (arguments.limit_mm_data_per_request or {}).get("image", MAX_IMAGES)

    @property
    def supports_causal_media_prefix(self) -> bool:
        """Lets SGLang cache the text before an image apart from that image."""
        return supports_causal_media_architectures(self.hf_config.architectures)

    async def process_mm_data_async(
        self, image_data: Any, input_text: Sequence[int], request_obj: Any, **_: Any
    ) -> MultimodalProcessorOutput:
        if request_obj.video_data or request_obj.audio_data:
            raise RequestError("K3 reads text and images, but no video or audio.")
        if len(image_data) > self.max_images:
            raise RequestError(
                f"At most {self.max_images} images may be in one request, not {len(image_data)}. "
                "--limit-mm-data-per-request sets this limit."
            )
        return await asyncio.to_thread(self._process, image_data, input_text)

    def _process(self, sources: Sequence[Any], prompt: Sequence[int]) -> MultimodalProcessorOutput:
        files = [_fetch(source, number) for number, source in enumerate(sources, 1)]
        pictures = prepare_pictures(files, self.vision.settings, self.context)
        pad, sizes = self.vision.config.pad_token, [picture.size for picture in pictures]
        ids: list[int] = []
        items: list[MultimodalDataItem] = []
        for id_ in frame_images(prompt, sizes, pad, self.vocabulary):
            if id_ != pad:
                ids.append(id_)
                continue
            picture = pictures[len(items)]
            item = MultimodalDataItem(
                modality=Modality.IMAGE,
                feature=picture.patches,
                offsets=[(len(ids), len(ids) + picture.tokens - 1)],
                model_specific_data={"grid": list(picture.grid)},
            )
            item.set_identity(picture.digest)
            items.append(item)
            ids += [pad] * picture.tokens
        return MultimodalProcessorOutput(mm_items=items, input_ids=ids, im_token_id=pad)


def _fetch(source: Any, number: int) -> Image.Image | bytes:
    """Loads an image through SGLang, so that its rules on files and hosts apply."""
    source = getattr(source, "url", source)
    if isinstance(source, Image.Image):
        return source
    if not isinstance(source, str | bytes):
        raise RequestError(f"Image {number} must be a URL, a file or a Pillow image.")
    try:
        return get_image_bytes(source)
    except (OSError, ValueError) as error:
        raise RequestError(f"Image {number} cannot be loaded: {error}") from error
