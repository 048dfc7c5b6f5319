"""A run of the draft's training. It learns the replies that the demo model was taught."""

import json
from pathlib import Path
from random import Random
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import save
from torch import Tensor

from demo import MODEL
from demo.drafting.network import Draft
from demo.training import curriculum
from demo.training.optimizer import Optimizer
from demo.training.samples import Encoder, Sample
from demo.training.settings import CONTEXT, LEARNT_TOKENS, WIDTH
from demo.training.weights import TEXT
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.model.stack import K3Model
from k3_plugin.model.taps import Taps
from k3_plugin.serving.standalone import Caches, open_model

BLOCK = 7
# The spelling of RadixArk/Kimi-K3-DSpark, whose mask is the same unused marker.
CONFIG: dict[str, Any] = {
    "architectures": ["DSparkDraftModel"],
    "model_type": "qwen3",
    "dtype": "bfloat16",
    "block_size": BLOCK,
    "dflash_config": {"mask_token_id": LEARNT_TOKENS + 240, "target_layer_ids": [0, 1, 2]},
    "num_target_layers": TEXT.num_layers,
    "markov_rank": 16,
    "markov_head_type": "vanilla",
    "enable_confidence_head": False,
    "vocab_size": TEXT.vocab_size,
    "hidden_size": WIDTH,
    "intermediate_size": 128,
    "hidden_act": "silu",
    "num_hidden_layers": 2,
    "layer_types": ["full_attention"] * 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-05,
    "max_position_embeddings": CONTEXT,
    "rope_parameters": {
        "rope_type": "yarn",
        "rope_theta": 10000.0,
        "factor": 16.0,
        "original_max_position_embeddings": CONTEXT // 16,
    },
    "tie_word_embeddings": False,
}

STEPS, _WARM_UP = 300, 20
_DIALOGUES_A_STEP, _ANCHORS_A_DIALOGUE = 6, 20
_DATA = curriculum.Stage(STEPS, 0, (30, 400), drills=0, readings=0.3, json_answers=0.1)
# A late row counts only if all before it were accepted.
_ROW_WEIGHTS = torch.exp(-torch.arange(BLOCK) / 4)
_UNSCORED = -100


def read_states(target: K3Model, ids: Tensor, layers: list[int], mixed: bool) -> Tensor:
    """Returns what a draft reads of one sequence, [T, taps × D]."""
    taps, caches = Taps(layers, mixed), Caches(target, max_length=len(ids))
    target(target.embed(ids), caches.advance({0: len(ids)}), taps)
    return torch.cat(taps.states, dim=1)


class DraftTrainer:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.seed, self.step = seed, 0
        self.target = open_model(MODEL, torch.float32)
        self.draft = Draft(CONFIG, self.target)
        self.optimizer = Optimizer(dict(self.draft.named_parameters()))
        self.encode = Encoder(Vocabulary.load(MODEL))

    def advance(self) -> float:
        self.step += 1
        rng, losses = Random(f"draft {self.seed} {self.step}"), list[Tensor]()
        while len(losses) < _DIALOGUES_A_STEP:
            if not (dialogue := curriculum.draw_dialogue(rng, _DATA)).pictures:
                losses.append(self._loss(self.encode(dialogue, rng), rng))
        loss = torch.stack(losses).mean()
        loss.backward()
        pace = min(1, self.step / _WARM_UP, 2 * (STEPS + 1 - self.step) / STEPS)
        self.optimizer.step(self.step, pace)
        return loss.item()

    def _loss(self, sample: Sample, rng: Random) -> Tensor:
        ids, said = torch.tensor(sample.ids), list(sample.weights)
        anchors = torch.tensor(rng.sample(said, min(len(said), _ANCHORS_A_DIALOGUE)))
        rows = anchors[:, None] + torch.arange(BLOCK)
        labels = torch.full((len(ids) + BLOCK,), _UNSCORED)
        labels[said] = ids[said]

        # The hosts hand over different states, so it learns to read both.
        states = read_states(self.target, ids, self.draft.taps, mixed=rng.random() < 0.5)
        logits = self.draft(states, ids, anchors, BLOCK)
        logits = logits + self.draft.bias(F.pad(ids, (0, BLOCK))[rows])
        losses = F.cross_entropy(logits.flatten(0, 1), labels[rows + 1].flatten(), reduction="none")
        return (losses.view_as(rows) * _ROW_WEIGHTS).mean()

    def export(self, folder: Path) -> None:
        tensors = {name: x.to(torch.bfloat16) for name, x in self.draft.state_dict().items()}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "model.safetensors").write_bytes(save(tensors, {"format": "pt"}))
        (folder / "config.json").write_text(json.dumps(CONFIG, indent=2) + "\n")
