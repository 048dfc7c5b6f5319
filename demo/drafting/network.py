"""DSpark's network, with the published drafts' tensor names, on transformers' Qwen3 layers.

A *block* starts with the *anchor*, the last token that was sampled, and is filled with mask tokens.
Each of its rows predicts the token after it. It attends to itself and to the *context*, one row for
each token before the anchor, which is projected from the target's hidden states. A low-rank Markov
head then adds a bias that depends on the token chosen for the row before.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import (
    Qwen3DecoderLayer,
    Qwen3RMSNorm,
    Qwen3RotaryEmbedding,
)

from k3_plugin.model.stack import K3Model


class Draft(nn.Module):
    """Takes a config in RadixArk's spelling. It shares the target's embedding and head."""

    def __init__(self, raw_config: Mapping[str, Any], target: K3Model) -> None:
        super().__init__()
        self.config = config = Qwen3Config(**raw_config, attn_implementation="sdpa")
        self.table, self.head = target.embed.weight.float(), target.head.weight.float()
        self.taps: list[int] = config.dflash_config["target_layer_ids"]
        width, rank = config.hidden_size, config.markov_rank
        self.fc = nn.Linear(len(self.taps) * width, width, bias=False)
        self.hidden_norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.layers = nn.ModuleList(
            Qwen3DecoderLayer(config, index) for index in range(config.num_hidden_layers)
        )
        self.norm = Qwen3RMSNorm(width, config.rms_norm_eps)
        self.markov_head = nn.ModuleDict(
            {
                "markov_w1": nn.Embedding(config.vocab_size, rank),
                "markov_w2": nn.Linear(rank, config.vocab_size, bias=False),
            }
        )
        self.rotary = Qwen3RotaryEmbedding(config)

    def forward(self, states: Tensor, ids: Tensor, anchors: Tensor, size: int) -> Tensor:
        """Returns logits [anchors, size, V], before the bias, for blocks that start at `anchors`.

        `states` [T, taps × D] and `ids` belong to one sequence.
        """
        context = self.hidden_norm(self.fc(states[: int(anchors.max())]))
        blocks = torch.full((len(anchors), size), self.config.dflash_config["mask_token_id"])
        blocks[:, 0] = ids[anchors]
        x = self.table[blocks.flatten()]

        # The context and every block form one row of tokens, and a mask keeps the blocks apart.
        past = torch.arange(len(context))
        positions = torch.cat([past, (anchors[:, None] + torch.arange(size)).flatten()])
        starts = torch.cat([past, anchors.repeat_interleave(size)])
        in_block = torch.arange(len(positions)) >= len(context)
        visible = torch.where(in_block, starts == starts[:, None], positions < starts[:, None])
        visible.fill_diagonal_(True)
        rotation = self.rotary(x, positions[None])

        layer: Any
        for layer, kind in zip(self.layers, self.config.layer_types, strict=True):
            mask = visible
            if kind == "sliding_attention":  # such a layer is causal inside a block too
                behind = positions[:, None] - positions
                mask = visible & (behind >= 0) & (behind < self.config.sliding_window)
            rows = torch.cat([context, layer.input_layernorm(x)])
            attended, _ = layer.self_attn(rows[None], rotation, mask[None, None])
            x = x + attended[0, len(context) :]
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return (self.norm(x) @ self.head.T).unflatten(0, blocks.shape)

    def bias(self, previous: Tensor) -> Tensor:
        return self.markov_head["markov_w2"](self.markov_head["markov_w1"](previous))

    def propose(self, states: Tensor, ids: Tensor, anchors: Tensor, size: int) -> Tensor:
        """Returns the greedy drafts [anchors, size]."""
        tokens = [ids[anchors]]
        for logits in self(states, ids, anchors, size).unbind(1):
            tokens.append((logits + self.bias(tokens[-1])).argmax(-1))
        return torch.stack(tokens[1:], dim=1)
