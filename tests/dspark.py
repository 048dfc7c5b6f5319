"""The demo model's draft in both published formats, and the tokens that it must propose."""

import json
from functools import cache

import torch
from safetensors.torch import load_file, save_file

from demo import DRAFT, MODEL
from k3_plugin.checkpoint.draft import draft_shapes
from k3_plugin.model.draft_config import DraftConfig
from k3_plugin.serving.standalone import open_model

CONFIG = json.loads((DRAFT / "config.json").read_text())
BLOCK = CONFIG["block_size"]
# Shorter than every prompt, and long enough that the draft is still often right.
WINDOW = {
    "layer_types": ["sliding_attention"] * 2,
    "use_sliding_window": True,
    "sliding_window": 24,
}
_OUTSIDE_THE_LAYERS = ("architectures", "dtype", "block_size", "markov_rank", "markov_head_type")


@cache
def target():
    return open_model(MODEL, torch.float32)


def speculators_config(config):
    """Respells a config as that of RedHatAI/Kimi-K3-speculator.dspark."""
    stack = dict(config)
    block = stack.pop("dflash_config")
    del stack["num_target_layers"], stack["enable_confidence_head"]
    top = {name: stack.pop(name) for name in _OUTSIDE_THE_LAYERS}
    method = {"proposal_type": "greedy", "speculative_tokens": top["block_size"]}
    return top | {
        "auto_map": {"": "config.DSparkSpeculatorConfig"},
        "aux_hidden_state_layer_ids": [layer + 1 for layer in block["target_layer_ids"]],
        "mask_token_id": block["mask_token_id"],
        "draft_vocab_size": stack["vocab_size"],
        "target_hidden_size": None,
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
        "sample_from_anchor": True,
        "sliding_window_non_causal": False,
        "speculators_model_type": "dspark",
        "speculators_config": {
            "algorithm": "dspark",
            "default_proposal_method": "greedy",
            "proposal_methods": [method],
            "verifier": {"name_or_path": str(MODEL)},
        },
        "transformer_layer_config": stack,
    }


def write(folder, config=CONFIG, tensors=None):
    """Writes the demo's draft with another config. A tensor given as None is left out."""
    tensors = load_file(DRAFT / "model.safetensors") | (tensors or {})
    folder.mkdir(exist_ok=True)
    save_file({k: v for k, v in tensors.items() if v is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_as_speculators(folder, config):
    """Such a draft also holds the target's embedding and head, and a confidence head."""
    tensors = {
        "embed_tokens.weight": target().embed.weight.clone(),
        "lm_head.weight": target().head.weight.clone(),
        "confidence_head.proj.weight": torch.ones(1, config["hidden_size"] + config["markov_rank"]),
        "confidence_head.proj.bias": torch.ones(1),
    }
    return write(folder, speculators_config(config), tensors)


def write_blank(folder, model):
    """Writes a draft of zeros for any checkpoint."""
    config = open_model(model).config
    raw = CONFIG | {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size}
    raw["num_target_layers"] = config.num_layers
    raw["dflash_config"] = {"mask_token_id": 0, "target_layer_ids": [0, config.num_layers - 1]}
    shapes = draft_shapes(DraftConfig.from_dict(raw, config), config)
    return write(folder, raw, {name: torch.zeros(shape) for name, shape in shapes.items()})


@torch.no_grad()
def expected_drafts(config, sequence, anchors, mixed):
    """Drafts from each anchor with transformers' layers, with no host and no draft cache."""
    from demo.drafting.network import Draft
    from demo.drafting.trainer import read_states

    draft = Draft(config, target())
    draft.load_state_dict(load_file(DRAFT / "model.safetensors"))
    ids = torch.tensor(sequence)
    states = read_states(target(), ids, draft.taps, mixed)
    return draft.propose(states, ids, torch.tensor(anchors), BLOCK).tolist()
