"""Checks a DSpark draft's tensors against its config.

Neither host does: each leaves a tensor that the files lack as it was allocated.
"""

from pathlib import Path

from k3_plugin.checkpoint.index import open_shards
from k3_plugin.checkpoint.reader import check_tensor
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.draft_config import DraftConfig

# A draft that lacks one of the first two uses the target's. The last scores a draft's chances.
_OPTIONAL = ("embed_tokens.", "lm_head.", "confidence_head.")


def draft_shapes(draft: DraftConfig, target: K3Config) -> dict[str, tuple[int, ...]]:
    """Lists the tensors that a draft must hold."""
    width, head = target.hidden_size, draft.head_size
    shapes: dict[str, tuple[int, ...]] = {
        "fc": (width, len(draft.taps) * width),
        "hidden_norm": (width,),
        "norm": (width,),
        "markov_head.markov_w1": (target.vocab_size, draft.markov_rank),
        "markov_head.markov_w2": (target.vocab_size, draft.markov_rank),
    }
    layer = {
        "input_layernorm": (width,),
        "self_attn.q_proj": (draft.heads * head, width),
        "self_attn.k_proj": (draft.kv_heads * head, width),
        "self_attn.v_proj": (draft.kv_heads * head, width),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "self_attn.o_proj": (width, draft.heads * head),
        "post_attention_layernorm": (width,),
        "mlp.gate_proj": (draft.inner_size, width),
        "mlp.up_proj": (draft.inner_size, width),
        "mlp.down_proj": (width, draft.inner_size),
    }
    for index in range(draft.layers):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def check_draft_weights(folder: Path, draft: DraftConfig, target: K3Config) -> None:
    shards, shapes = open_shards(folder), draft_shapes(draft, target)
    advice = "Fetch the draft again, with its own config."
    for name, shape in shapes.items():
        if name not in shards:
            raise K3Error(f"{folder} lacks tensor {name}, which its config calls for. {advice}")
        check_tensor(shards[name], name, shape)
    for name in shards:
        if name not in shapes and not name.startswith(_OPTIONAL):
            raise K3Error(f"{folder} holds tensor {name}, which its config does not. {advice}")
