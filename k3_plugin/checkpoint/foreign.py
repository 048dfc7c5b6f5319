"""Recognises other programs' checkpoints, where config.json does not give them away."""

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from k3_plugin.model.quantization_config import unreadable

# A GGUF file begins with its architecture's name.
_ARCHITECTURE_BYTES = 256
_TELLTALES = {
    ".switch_mlp.": "MLX's format",
    ".weight_scale_2": "NVIDIA ModelOpt's layout",
    ".qweight": "AutoAWQ's or AutoGPTQ's own layout",
    ".weight_scale_inv": "fp8",
}


def is_gguf(model: str | Path) -> bool:
    """Says whether this is a GGUF file, or a folder or hub name that offers only those."""
    path = Path(model)
    if path.is_dir():
        has_gguf = any(path.glob("*.gguf")) or any(path.glob("*/*.gguf"))
        return has_gguf and not any(path.glob("*.safetensors"))
    if path.is_file():
        return path.suffix.lower() == ".gguf"
    return str(model).lower().partition(":")[0].endswith("gguf")  # as in owner/Name-GGUF:Q4_K_M


def refuse_gguf(model: str | Path) -> None:
    if is_gguf(model):
        raise unreadable("GGUF, llama.cpp's format")


def refuse_kimi_gguf(model: str) -> None:
    """For a host, which may know how to serve some other model's GGUF."""
    if not is_gguf(model):
        return
    path, clues = Path(model), model.encode()
    if first := path if path.is_file() else min(path.rglob("*.gguf"), default=None):
        with suppress(OSError), first.open("rb") as file:
            clues = file.read(_ARCHITECTURE_BYTES)
    if re.search(rb"kimi[-_]?(k3|linear)", clues, re.IGNORECASE):
        refuse_gguf(model)


def refuse_foreign_tensors(names: Iterable[str]) -> None:
    for name in names:
        for telltale, format in _TELLTALES.items():
            if telltale in name:
                raise unreadable(f"{format} (it holds {name})") from None
