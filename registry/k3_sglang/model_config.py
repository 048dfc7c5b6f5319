"""Reads the model's config apart from SGLang, whose copy is padded and loses the quantisation."""

import json
from collections.abc import Mapping
from typing import Any

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.hosts.configs import peek_config
from k3_plugin.model.fields import Fields
from k3_plugin.model.transformers_dialect import in_released_spelling
from k3_plugin.serving.plan import StoredModel

# SGLang's copy of the overrides may hold some of ours, so it carries the user's under this name.
_USERS_OVERRIDES = "k3_plugin_user_overrides"


def names_a_model(args: Any) -> bool:
    return args.model_path.lower() not in ("none", "dummy")


def stored_model(args: Any) -> StoredModel:
    """Describes any model. It has no architecture if its config cannot be read."""
    stored = peek_config(args.model_path, args.revision) if names_a_model(args) else {}
    raw = _overridden(stored, _overrides(args))
    return StoredModel(args.model_path, raw, args.revision, args.download_dir)


def overrides_for_host(args: Any, model: StoredModel) -> str:
    """Adds what SGLang needs to size our caches to the user's `--json-model-override-args`."""
    # SGLang would look for MXFP4 kernels of its own, and refuse fp32.
    ours: dict[str, Any] = {"quantization_config": None}
    stored = Fields(read_json(model.folder / "config.json"))
    if "linear_attn_config" not in stored and "text_config" not in stored:
        ours["linear_attn_config"] = in_released_spelling(stored).get("linear_attn_config")
    users = _overrides(args)
    mla = model.config.mla
    if not mla.indexer:
        return json.dumps(ours | users)

    # Our index keys lie inside the MLA rows, so to SGLang K3.1 is a K3 with wider rows.
    text = {
        "dsa_config": None,
        "index_topk": None,
        "qk_rope_head_dim": mla.cache_width - mla.latent_rank,
    }
    if "text_config" in stored:
        text = {"index_topk": None, "text_config": users.get("text_config", {}) | text}
    return json.dumps(ours | users | text | {_USERS_OVERRIDES: users})


def _overrides(args: Any) -> dict[str, Any]:
    overrides = json.loads(args.json_model_override_args)
    overrides = overrides.get(_USERS_OVERRIDES, overrides)
    if overrides.get("quantization_config") is None:
        overrides.pop("quantization_config", None)
    return overrides


def _overridden(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Applies overrides as SGLang does: those of the text config go field by field."""
    merged = {**stored, **overrides}
    if "text_config" in stored and "text_config" in overrides:
        merged["text_config"] = stored["text_config"] | overrides["text_config"]
    return merged
