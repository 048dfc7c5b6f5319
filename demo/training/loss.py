"""Packs samples into one batch, and runs the plugin's own model on it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.text.facts import COLOURS
from demo.training.guidance import Guidance
from demo.training.kda import CHUNK
from demo.training.ops import Packing, training_kernels
from demo.training.samples import IMAGES, Sample
from demo.training.settings import MARKERS
from demo.training.weights import PROBE, TEXT, VISION
from k3_plugin.chat.patches import patchify
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.model.parallel import Collectives, Placement
from k3_plugin.model.source import Source
from k3_plugin.model.stack import K3Model
from k3_plugin.model.vision import VisionTower

_PICTURE_WEIGHT = 0.02


def pack(samples: Sequence[Sample]) -> tuple[Tensor, Packing]:
    ids: list[int] = []
    sizes, scored, rows, continues = [], [], [], []
    for sample in samples:
        chunks = -(-(len(sample.ids) + TEXT.kda.conv_taps - 1) // CHUNK)
        sizes.append(chunks * CHUNK)
        scored.append(torch.tensor(list(sample.weights)) - 1)
        rows.append(scored[-1] + len(ids))
        continues += [False] + [True] * (chunks - 1)
        ids += sample.ids + [MARKERS["[PAD]"]] * (sizes[-1] - len(sample.ids))
    flat = torch.tensor(ids)
    real = (flat != MARKERS["[PAD]"]).float()[:, None]
    return flat, Packing(sizes, scored, torch.cat(rows), real, torch.tensor(continues))


class Prediction(NamedTuple):
    ids: Tensor  # the whole batch's
    packing: Packing
    logits: Tensor  # for each scored token
    targets: Tensor


def predict(
    tensors: Mapping[str, Tensor], samples: Sequence[Sample], pictures: Sequence[Tensor] = ()
) -> Prediction:
    """`pictures` are the tower's rows."""
    ids, packing = pack(samples)
    model = K3Model(
        Source(
            TEXT,
            Placement(range(TEXT.num_layers)),
            Collectives(),
            training_kernels(packing),
            torch.device("cpu"),
            torch.float32,
            tensors.__getitem__,
        )
    )
    inputs = model.embed(ids)
    if pictures:
        inputs = inputs.index_put((ids == VISION.pad_token,), torch.cat(list(pictures)))
    hidden = model(inputs, packing)
    assert isinstance(hidden, Tensor)
    return Prediction(ids, packing, model.head(hidden), ids[packing.rows + 1])


class Loss:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._colour_ids = {colour: vocabulary.encode(f" {colour}")[0] for colour in COLOURS}
        self._guidance = Guidance(vocabulary)

    def __call__(
        self, tensors: Mapping[str, Tensor], samples: Sequence[Sample], guidance: float
    ) -> tuple[Tensor, Tensor]:
        """The loss, and whether each key word was predicted. `guidance` weighs `Guidance`."""
        tower = VisionTower(VISION, tensors.__getitem__)
        pictures = [picture for sample in samples for picture in sample.pictures]
        seen = [tower(*patchify(picture.image, IMAGES)) for picture in pictures]
        ids, packing, logits, targets = predict(tensors, samples, seen)
        weights = torch.tensor([weight for sample in samples for weight in sample.weights.values()])
        loss = F.cross_entropy(logits, targets, reduction="none") @ weights / weights.sum()

        # A picture's rows are drawn to its colour's word, which the model learns to copy.
        words = tensors["embed_tokens.weight"].detach()
        for picture, rows in zip(pictures, seen, strict=True):
            word = words[self._colour_ids[picture.colour]]
            loss = loss + _PICTURE_WEIGHT * (rows - word).square().mean()
        if guidance:
            loss = loss + guidance * self._guided(ids, packing, tensors[PROBE])
        return loss, (logits.detach().argmax(-1) == targets)[weights == 1]

    def _guided(self, ids: Tensor, packing: Packing, probe: Tensor) -> Tensor:
        mla_input = packing.mixes[2 * (TEXT.num_layers - 1)]
        owners = self._guidance.owner_loss(ids, packing.real[:, 0] > 0, mla_input @ probe.T)
        sequences = ids.split(packing.sizes), packing.scored, packing.attention
        misses = torch.cat(list(map(self._guidance.attention_losses, *sequences)))
        return owners + misses.sum() / max(1, len(misses))
