"""A prompt with images, run cold and whole with no host."""

import json

import torch

from k3_plugin.chat.pictures import prepare_pictures
from k3_plugin.serving.standalone import Caches, open_model
from k3_plugin.serving.vision import Vision, load_image_encoder
from tests.hosts.ties import reference_model


class Seer:
    def __init__(self, folder, kernels=None, dtype=torch.float32, device="cpu"):
        self.model = (
            open_model(folder, dtype, kernels, device) if kernels else reference_model(folder)
        )
        self.vision = Vision.read(folder, json.loads((folder / "config.json").read_text()))
        self.encode = load_image_encoder(folder, self.vision.config, self.model)

    def features(self, path):
        (picture,) = prepare_pictures([path.read_bytes()], self.vision.settings, 10**6)
        return self.encode(picture.patches, picture.grid)

    def logits(self, prompt, paths, reply=()):
        model, images, pad = self.model, iter(paths), self.vision.config.pad_token
        embedded = model.embed(torch.tensor([*prompt, *reply], device=model.device)).split(1)
        rows = torch.cat(
            [
                self.features(next(images)) if at < len(prompt) and prompt[at] == pad else row
                for at, row in enumerate(embedded)
            ]
        )
        return model.head(model(rows, Caches(model, max_length=len(rows)).advance({0: len(rows)})))
