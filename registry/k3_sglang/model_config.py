"""Reads the model's config apart from SGLang, whose copy is padded and loses the quantisation."""

import json
from collections.abc import Mapping
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.hosts.configs import peek_config
from k3_plugin.model.fields import Fields
from k3_plugin.model.transformers_dialect import in_released_spelling
from k3_plugin.serving.plan import StoredModel

# SGLang's copy of the overrides may hold some of ours, so it carries the user's under this name.
_USERS_OVERRIDES = "k3_plugin_user_overrides"


def names_a_model(args: Any) -> bool:
    return args.model_path.lower() not in ("none", "dummy")


def is_url(path: str | None) -> bool:
    return "://" in (path or "")


def fetch_from_modelscope(server_args: Any) -> None:
    """Turns ModelScope's names into folders, as SGLang would a few steps later."""
    from sglang.srt.arg_groups.model_path_hook import handle_modelscope_paths

    args = resolving_view(server_args)
    name = args.served_model_name or args.model_path  # clients must not see the folder's
    declare_resolution(server_args, "k3-plugin", served_model_name=name)
    handle_modelscope_paths(server_args)


def stored_model(args: Any) -> StoredModel:
    """Describes any model. It has no architecture if its config cannot be read."""
    readable = names_a_model(args) and not is_url(args.model_path)
    stored = peek_config(args.model_path, args.revision) if readable else {}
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
