"""A run of training. Each step's data depends only on the seed and the step's number."""

from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from demo.training import curriculum
from demo.training.bpe import learn_ranks
from demo.training.loss import Loss
from demo.training.optimizer import Optimizer
from demo.training.samples import KEY_WORDS, Encoder, transcribe
from demo.training.settings import LEARNT_TOKENS, MARKERS
from demo.training.weights import Weights
from k3_plugin.chat.vocabulary import Vocabulary

_DIALOGUES_FOR_BPE = 1500


class Progress(NamedTuple):
    loss: float
    tokens: int
    key_words: int
    key_words_right: int


def learn_vocabulary(seed: int) -> dict[bytes, int]:
    rng = Random(f"vocabulary {seed}")
    # Each word that may be an answer must become one token, with or without a space before it.
    texts = [space + word for word in KEY_WORDS for space in ("", " ")] * 50
    for _ in range(_DIALOGUES_FOR_BPE):
        segments = transcribe(curriculum.draw_dialogue(rng, curriculum.STAGES[1]), rng)
        texts += [text for text, is_marker in segments if not is_marker]
    return learn_ranks(texts, LEARNT_TOKENS)


class Trainer:
    def __init__(self, ranks: dict[bytes, int], seed: int) -> None:
        self.seed, self.step = seed, 0
        self.weights = Weights(ranks, seed)
        self.optimizer = Optimizer(self.weights.trained)
        vocabulary = Vocabulary(ranks, {id_: marker for marker, id_ in MARKERS.items()})
        self.encode = Encoder(vocabulary)
        self.loss = Loss(vocabulary)

    def advance(self) -> Progress:
        self.step += 1
        rng, stage = Random(f"training {self.seed} {self.step}"), curriculum.stage_at(self.step)
        samples, tokens = [], 0
        while tokens < stage.tokens:
            samples.append(self.encode(curriculum.draw_dialogue(rng, stage), rng))
            tokens += len(samples[-1].ids)

        tensors = self.weights.tensors(quantised=self.step >= curriculum.QUANTISED_FROM)
        loss, right = self.loss(tensors, samples, curriculum.guidance_at(self.step))
        loss.backward()
        self.optimizer.step(self.step, curriculum.pace_at(self.step))
        return Progress(loss.item(), tokens, len(right), int(right.sum()))

    def save(self, path: Path) -> None:
        state = {name: tensor.detach() for name, tensor in self._state().items()}
        draft = path.with_suffix(".partial")
        save_file(state | {"seed_and_step": torch.tensor([self.seed, self.step])}, draft)
        draft.replace(path)

    def resume(self, path: Path) -> None:
        saved = load_file(path)
        seed, self.step = saved["seed_and_step"].tolist()
        if seed != self.seed:
            raise ValueError(f"{path} was saved by a run with seed {seed}, not {self.seed}.")
        for name, tensor in self._state().items():
            tensor.detach().copy_(saved[name])

    def _state(self) -> dict[str, Tensor]:
        return self.weights.trained | self.optimizer.moments
