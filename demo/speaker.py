"""Greedy replies from a checkpoint with no host, through the plugin's serving kernels."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from demo import MODEL
from demo.text.schemas import Json
from k3_plugin.chat.patches import SETTINGS_FILE, ImageSettings, patchify
from k3_plugin.chat.segments import END_OF_MESSAGE, image_prompt
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.index import open_shards
from k3_plugin.model.vision import VisionTower
from k3_plugin.model.vision_config import VisionConfig
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, open_model

_LONGEST_REPLY = 96


class Reply(NamedTuple):
    xtml: str  # all that was generated
    tokens: Sequence[int] = ()

    @property
    def thought(self) -> str:
        return self._text_before("think")

    @property
    def content(self) -> str:
        return self._text_before("response")

    def _text_before(self, tag: str) -> str:
        found = re.search(rf"([^>]*)<\|close\|>{tag}<\|sep\|>", self.xtml)
        return found[1] if found else ""


class Speaker:
    def __init__(
        self,
        folder: Path = MODEL,
        dtype: torch.dtype = torch.bfloat16,
        numerics: Numerics | None = None,
    ) -> None:
        self.model, self.numerics = open_model(folder, dtype, numerics=numerics), numerics
        self.vocabulary = Vocabulary.load(folder)
        self.images = ImageSettings.from_dict(read_json(folder / SETTINGS_FILE))
        shards = open_shards(folder)
        self.tower = VisionTower(
            VisionConfig.from_dict(read_json(folder / "config.json")),
            lambda name: shards[name].tensor(name).to(dtype),
        )

    @torch.no_grad()
    def reply(
        self, messages: list[Json], images: Sequence[Image.Image] = (), **options: Any
    ) -> Reply:
        """`options` are those of `render`."""
        prompts = [image_prompt(*image.size, self.images.tokens(image.size)) for image in images]
        segments = render(messages, image_prompts=prompts, **{"thinking_effort": "max", **options})
        ids = torch.tensor(self.vocabulary.encode_segments(segments))
        inputs = self.model.embed(ids)
        if images:
            inputs[ids == self.tower.config.pad_token] = torch.cat(list(map(self._see, images)))

        caches = Caches(self.model, max_length=len(ids) + _LONGEST_REPLY, numerics=self.numerics)
        end = self.vocabulary.marker_ids[END_OF_MESSAGE]
        said: list[int] = []
        while len(said) < _LONGEST_REPLY and end not in said:
            hidden = self.model(inputs, caches.advance({0: len(inputs)}))
            assert isinstance(hidden, Tensor)
            token = self.model.head(hidden[-1:]).argmax(-1)
            said.append(int(token))
            inputs = self.model.embed(token)
        return Reply(self.vocabulary.decode(said), said)

    def _see(self, image: Image.Image) -> Tensor:
        patches, grid = patchify(image, self.images)
        return self.tower(patches.to(self.model.dtype), grid)
