"""The draft's training, and the figures in its model card."""

import json

import pytest
import torch
from safetensors.torch import load_file

from demo import DRAFT
from demo.drafting.trainer import DraftTrainer
from demo.evaluate_draft import tokens_a_step


def test_training_lowers_the_loss_and_writes_the_committed_layout(tmp_path):
    trainer = DraftTrainer(0)
    losses = [trainer.advance() for _ in range(3)]
    trainer.step = 0  # the same dialogues again
    assert trainer.advance() < losses[0]

    trainer.export(tmp_path)
    new, old = (
        (
            json.loads((folder / "config.json").read_text()),
            {
                name: (x.shape, x.dtype)
                for name, x in load_file(folder / "model.safetensors").items()
            },
        )
        for folder in (tmp_path, DRAFT)
    )
    assert new == old


@pytest.mark.exhaustive
@pytest.mark.parametrize("mixed", [False, True])
def test_the_model_card_gives_the_measured_tokens_a_step(mixed):
    with torch.no_grad():
        measured = tokens_a_step(mixed)
    assert f"| {measured:.1f} |" in (DRAFT / "README.md").read_text()
