"""Lets transformers, which both hosts read configs with, open a K3 config saved by Notepad."""

import codecs
import json
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.errors import K3Error
from k3_plugin.model.config import MODEL_TYPES

Reader = Callable[[Any], dict[str, Any]]


@cache
def tolerate_in_configs() -> None:
    """transformers has no hook for this. Any other model's file fails as it did."""
    from transformers import GenerationConfig, PreTrainedConfig

    for owner in (PreTrainedConfig, GenerationConfig):
        owner._dict_from_json_file = staticmethod(_tolerant(owner._dict_from_json_file))


def _tolerant(read: Reader) -> Reader:
    def read_ours_too(json_file: Any) -> dict[str, Any]:
        try:
            return read(json_file)
        except json.JSONDecodeError:
            path = Path(json_file)
            if path.read_bytes().startswith(codecs.BOM_UTF8) and _holds_our_model(path.parent):
                return read_json(path)
            raise

    return read_ours_too


def _holds_our_model(folder: Path) -> bool:
    try:
        return read_json(folder / "config.json").get("model_type") in MODEL_TYPES
    except K3Error:
        return False
