"""Matches the names in a checkpoint with those that its config calls for."""

import re
from collections.abc import Collection, Iterable

from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config

VISION_PREFIXES = ("vision_tower.", "mm_projector.")
_LAYER = re.compile(r"layers\.(\d+)\.")
# `save_pretrained` in transformers files a dense MLP under the name of the mixture.
_DENSE_AS_MOE = re.compile(r"\.block_sparse_moe\.(?=(gate|up|down)_proj\.)")
# llmcompressor files an expert's matrices under the names of an MLP's.
_EXPERT_AS_MLP = re.compile(r"(.*\.experts\.\d+\.)(gate|up|down)_proj(\..*)")
_EXPERT_MATRICES = {"gate": "w1", "up": "w3", "down": "w2"}
_ACTIVATION_SCALE = re.compile(r"\.(in|out)put_(global_scale|scale|zero_point)$")
_CACHE_SCALE = re.compile(r"\.self_attn\.[qkv]_(scale|zero_point)$")


def short_name(stored_name: str) -> str:
    name = stored_name.removeprefix("language_model.").removeprefix("model.")
    if "_proj." not in name:
        return name
    if found := _EXPERT_AS_MLP.fullmatch(name):
        return found[1] + _EXPERT_MATRICES[found[2]] + found[3]
    return _DENSE_AS_MOE.sub(".mlp.", name)


def match_names(config: K3Config, wanted: Collection[str], stored: Iterable[str]) -> dict[str, str]:
    """Maps each wanted name to its stored one. Every other stored name must be a known extra."""
    found: dict[str, str] = {}
    unknown = []
    prefix = "model."
    for full_name in stored:
        if full_name.startswith("language_model."):
            prefix = "language_model.model."
        name = short_name(full_name)
        if name in wanted and name not in found:
            found[name] = full_name
        elif not _is_set_aside(config, name):
            unknown.append(full_name)

    if missing := [name for name in wanted if name not in found]:
        owner = prefix.removesuffix("model.") if missing[0] == "lm_head.weight" else prefix
        extra = f" It also holds {_listed(unknown)}, which the config does not." if unknown else ""
        missing[0] = owner + missing[0]
        raise K3Error(
            f"The checkpoint lacks {_listed(missing)}, which config.json "
            f"calls for.{extra} Fetch the checkpoint again, with its own config."
        )
    if unknown:
        raise K3Error(
            f"The checkpoint holds {_listed(unknown)}, for which config.json has no place, so the "
            "output would be wrong. Use the config that belongs to these weights."
        )
    return found


def _is_set_aside(config: K3Config, name: str) -> bool:
    if name.startswith(VISION_PREFIXES) or (config.tied_head and name == "lm_head.weight"):
        return True
    if config.quantization.asks_for_quantized_activations and _ACTIVATION_SCALE.search(name):
        return True
    if config.quantization.has_cache_scales and _CACHE_SCALE.search(name):
        return True
    layer = _LAYER.match(name)
    return config.has_draft_layers and layer is not None and int(layer[1]) >= config.num_layers


def _listed(names: list[str]) -> str:
    return f"tensor {names[0]}" + (f" and {len(names) - 1:,} more" if len(names) > 1 else "")
