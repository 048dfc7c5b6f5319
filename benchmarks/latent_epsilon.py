"""Measures what it does to restore a record that the other model class wrote.

    python -m benchmarks.latent_epsilon [MODEL]

The hosts' own K3 gives the two latent norms `rms_norm_eps`. Moonshot's code and ours use 1e-6.
Each row compares the second half of a chat with our model in fp32, as a KL divergence in nats.
"""

import sys
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from demo import quiz
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from k3_plugin.cli.bench.divergence import between
from k3_plugin.model import mla
from k3_plugin.model.stack import K3Model
from k3_plugin.serving.standalone import Caches, extend, open_model

DEMO = Path(__file__).resolve().parents[1] / "demo/model"
CHATS = 8


def continue_chat(writer: K3Model, reader: K3Model, chat: list[int]) -> Tensor:
    caches, half = Caches(writer, max_length=len(chat)), len(chat) // 2
    extend(caches, {0: chat[:half]})
    caches.model = reader
    return extend(caches, {0: chat[half:]})[0].float().log_softmax(-1)


def main(folder: Path = DEMO) -> None:
    ours, rounded = open_model(folder, torch.float32), open_model(folder, torch.bfloat16)
    with patch.object(mla, "LATENT_NORM_EPS", ours.config.eps):
        theirs = open_model(folder, torch.float32)
    vocabulary = Vocabulary.load(folder)
    messages = [quiz.conversation(seed, turns=3)[0] for seed in range(CHATS)]
    chats = [vocabulary.encode_segments(render(each)) for each in messages]

    def scores(writer: K3Model, reader: K3Model) -> Tensor:
        return torch.cat([continue_chat(writer, reader, chat) for chat in chats])

    exact = scores(ours, ours)
    rows = {
        "a host's ε throughout": scores(theirs, theirs),
        "a host's ε in the restored half": scores(theirs, ours),
        "bf16 throughout": scores(rounded, rounded),
    }
    print(f"{len(exact)} tokens")
    for name, found in rows.items():
        changed = int((found.argmax(-1) != exact.argmax(-1)).sum())
        largest = float((found - exact).abs().max())
        mean = between(exact.double().log_softmax(-1), found.double().log_softmax(-1))["mean"]
        print(f"{name}: KL {mean:.1e}, log-probability off by {largest:.1e}, {changed} changed")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
