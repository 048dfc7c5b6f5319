"""Reads config.json through transformers, as both hosts do."""

import json
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from k3_plugin.hosts.reach import patches, uses


def peek_config(model: str, revision: str | None) -> dict[str, Any]:
    """Returns any model's config.json, or nothing if it cannot be read. The host reports that."""
    from transformers import PreTrainedConfig

    with suppress(Exception):  # someone else's model must reach the host, whatever it holds
        if not Path(model).is_file():  # transformers would read a GGUF file whole, as JSON
            return dict(PreTrainedConfig.get_config_dict(model, revision=revision)[0])
    return {}


@cache
@uses("transformers:PreTrainedConfig._decode_special_floats")
@patches(
    "transformers:PreTrainedConfig._dict_from_json_file",
    "transformers:GenerationConfig._dict_from_json_file",
)
def accept_byte_order_marks(_: Any) -> Any:
    """Lets transformers open a config that Notepad saved. Given bytes, `json` accepts the mark."""
    from transformers import PreTrainedConfig

    def read(json_file: str) -> Any:
        return PreTrainedConfig._decode_special_floats(json.loads(Path(json_file).read_bytes()))

    return staticmethod(read)
