"""Scores each layer's guess at the next one's experts, on chats that the demo model has not seen.

python -m benchmarks.paging.guesses [MODEL]
"""

import sys
from functools import partial
from itertools import pairwise
from pathlib import Path

import torch
from torch import Tensor

from demo import MODEL, quiz
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from k3_plugin.model.moe import Moe
from k3_plugin.serving.standalone import Caches, extend, open_model


def right_guesses(folder: Path, chats: int) -> Tensor:
    """Says which guesses were right, as bool [tokens of all layers, likeliest first]."""
    model, vocabulary = open_model(folder, kernels="cpu"), Vocabulary.load(folder)
    guessed: list[Tensor] = []
    picked: list[Tensor] = []

    def guess(early: partial[None], x: Tensor) -> None:
        router = early.keywords["router"]
        logits = model.kernels.linear(x * router.rescale, router.weight)
        guessed.append(model.kernels.route(logits, router.bias, router.routing)[0])

    for (_, layer), (_, after) in pairwise(model.layers):
        if isinstance(layer, Moe) and isinstance(layer.guess_next, partial):
            assert isinstance(after, Moe)
            layer.guess_next, after.read_ahead = partial(guess, layer.guess_next), picked.append

    for seed in range(chats):
        reading = quiz.reading(seed, 300)
        for messages in (quiz.conversation(seed).messages, reading.messages(reading.questions[0])):
            tokens = vocabulary.encode_segments(render(messages))
            extend(Caches(model, max_length=len(tokens)), {0: tokens})
    return (torch.cat(guessed)[:, :, None] == torch.cat(picked)[:, None]).any(2)


def main(folder: Path = MODEL) -> None:
    right = right_guesses(folder, chats=8).float()
    by_rank = ", ".join(f"{share:.0%}" for share in right.mean(0))
    print(f"{right.mean():.0%} of {right.numel():,} guesses are right. By rank: {by_rank}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
