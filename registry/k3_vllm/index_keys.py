"""Fits vLLM's model config to Kimi K3.1, whose index keys we cache inside the MLA rows."""

from vllm.config import ModelConfig

from k3_plugin.model.config import K3Config
from k3_vllm import compat


def make_room_for_index_keys(model_config: ModelConfig) -> None:
    raw = model_config.hf_config.to_dict()
    if not K3Config.from_dict(raw).mla.indexer:
        return
    # vLLM has dropped the options that it does not know. They must be refused, not ignored.
    stored = compat.stored_config(model_config)
    text, stored_text = raw.get("text_config", raw), stored.get("text_config", stored)
    text["dsa_config"] = (stored_text.get("dsa_config") or {}) | text["dsa_config"]
    compat.set_row_width(model_config, K3Config.from_dict(raw).mla.cache_width)
