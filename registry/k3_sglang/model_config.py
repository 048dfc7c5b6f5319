"""Reads the model's config apart from SGLang, whose copy is padded and loses the quantisation."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs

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


def in_s3(path: str | None) -> bool:
    return (path or "").lower().startswith("s3://")


def name_and_url(path: str) -> tuple[str, str | None]:
    """For a model in S3, returns the folder of SGLang's copy of its config, and its URL."""
    from sglang.srt.utils.runai_utils import ObjectStorageModel

    return (ObjectStorageModel.get_path(path), path) if in_s3(path) else (path, None)


def fetch_config(server_args: Any) -> None:
    """Fetches a model from ModelScope, or its config from S3, as SGLang would a few steps later."""
    from sglang.srt.arg_groups import model_path_hook

    args = resolving_view(server_args)
    if in_s3(args.model_path):
        model_path_hook.handle_model_source_paths(server_args)
    elif envs.SGLANG_USE_MODELSCOPE.get() and names_a_model(args):
        name = args.served_model_name or args.model_path  # clients must not see the folder's
        declare_resolution(server_args, "k3-plugin", served_model_name=name)
        model_path_hook.handle_modelscope_paths(server_args)


def stored_model(args: Any) -> StoredModel:
    """Describes any model. It has no architecture if its config cannot be read."""
    name, url = name_and_url(args.model_path)
    readable = Path(name).is_dir() if is_url(args.model_path) else names_a_model(args)
    raw = _overridden(peek_config(name, args.revision) if readable else {}, users_overrides(args))
    return StoredModel(name, raw, args.revision, args.download_dir, weights_url=url)


def overrides_for_host(args: Any, model: StoredModel) -> str:
    """Adds what SGLang needs to size our caches to the user's `--json-model-override-args`."""
    # SGLang would look for its own kernels for packed weights, and refuse fp32.
    ours: dict[str, Any] = {"quantization_config": None}
    stored = Fields(read_json(model.folder / "config.json"))
    if "linear_attn_config" not in stored and "text_config" not in stored:
        ours["linear_attn_config"] = in_released_spelling(stored).get("linear_attn_config")
    users = users_overrides(args)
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


def users_overrides(args: Any) -> dict[str, Any]:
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
