"""Reads a DSpark draft's config, in either published spelling, and checks that it fits K3.

The hosts build the draft themselves. They would start with many drafts that belong to another
model, and then only accept none of their tokens.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.fields import Fields

_FILE = "The draft's config.json"


@dataclass(frozen=True)
class DraftConfig:
    taps: tuple[int, ...]  # the target's layers, counted from 0, whose outputs the draft reads
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    inner_size: int
    markov_rank: int

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any], target: K3Config) -> "DraftConfig":
        top = Fields(raw, file=_FILE)
        if "transformer_layer_config" in top:  # as the speculators library saves it
            stack, block = top.section("transformer_layer_config"), top
            taps_field, first_layer = "aux_hidden_state_layer_ids", 1
        else:
            stack, block = top, top.section("dflash_config") if "dflash_config" in top else top
            taps_field, first_layer = "target_layer_ids", 0
        _refuse_other_kinds(stack, top)

        for name, size in (("hidden_size", target.hidden_size), ("vocab_size", target.vocab_size)):
            if stack.count(name) != size:
                stack.refuse(name, f"is {stack.count(name)}, but the model's is {size}")
        top.one_of("draft_vocab_size", target.vocab_size)
        if block.count("mask_token_id", minimum=0) >= target.vocab_size:
            block.refuse("mask_token_id", f"is past the model's {target.vocab_size} tokens")
        heads = stack.count("num_attention_heads")
        return cls(
            taps=_read_taps(block, taps_field, first_layer, target),
            layers=stack.count("num_hidden_layers"),
            heads=heads,
            kv_heads=stack.count("num_key_value_heads", heads),
            head_size=stack.count("head_dim", target.hidden_size // heads),
            inner_size=stack.count("intermediate_size"),
            markov_rank=top.count("markov_rank"),
        )

    def check_ranks(self, ranks: int) -> None:
        """Refuses a tensor-parallel size. Ranks share a key head where there are too few."""
        shares_keys = not (self.kv_heads % ranks and ranks % self.kv_heads)
        if self.heads % ranks or self.inner_size % ranks or not shares_keys:
            raise K3Error(
                f"The draft's {self.heads} heads, {self.kv_heads} key heads and MLP of width "
                f"{self.inner_size} cannot be split over {ranks} tensor-parallel ranks."
            )


def _refuse_other_kinds(stack: Fields, top: Fields) -> None:
    if "kv_lora_rank" in stack:
        raise K3Error(
            "k3-plugin's model takes DSpark drafts with Qwen3 layers, and this one has MLA layers. "
            "Use RadixArk/Kimi-K3-DSpark or RedHatAI/Kimi-K3-speculator.dspark."
        )
    if "quantization_config" in top:
        raise K3Error("k3-plugin's model does not take a quantised draft. Use its bf16 release.")
    stack.one_of("model_type", "qwen3")
    stack.one_of("attention_bias", False)
    top.one_of("markov_head_type", "vanilla")


def _read_taps(fields: Fields, name: str, first: int, target: K3Config) -> tuple[int, ...]:
    """Reads a list of layers, of which the target's first is numbered `first`."""
    ids, valid = fields.get(name), range(first, first + target.num_layers)
    in_range = isinstance(ids, list) and all(type(id_) is int and id_ in valid for id_ in ids)
    if not (ids and in_range and ids == sorted(set(ids))):
        fields.refuse(name, f"must list layers from {first} to {valid[-1]} in order, not {ids!r}")
    return tuple(id_ - first for id_ in ids)
