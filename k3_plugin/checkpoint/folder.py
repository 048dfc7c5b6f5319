"""Finds a checkpoint's folder, and the files in it."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3_plugin.checkpoint.foreign import refuse_gguf
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config

INDEX = "model.safetensors.index.json"
CHAT_TEMPLATE = "chat_template.jinja"
_OPTIONAL_FILES = ("*config.json", "tiktoken.model", CHAT_TEMPLATE, INDEX)


def locate(
    model: str | Path,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    weights: bool = True,
) -> Path:
    """Returns a model's folder. A name on the Hugging Face Hub is downloaded first."""
    refuse_gguf(model)
    if Path(model).is_dir():
        return Path(model)

    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        options: dict[str, Any] = {"revision": revision, "cache_dir": cache_dir, "token": token}
        return Path(snapshot_download(str(model), allow_patterns=list(patterns), **options))

    needed = ["config.json", *([INDEX, "*.safetensors"] if weights else [])]
    try:
        # Offline, a cache that holds only what text needs must still serve.
        with suppress(OSError, ValueError):
            return fetch(*needed, *_OPTIONAL_FILES)
        return fetch(*needed)
    except (OSError, ValueError) as error:
        raise K3Error(
            f"{model} is not a folder, and the Hugging Face Hub did not supply it: {error}"
        ) from error


def locate_readable(model: str | Path) -> Path:
    """As `locate`, but downloads no weights unless the model accepts their config."""
    if not Path(model).is_dir():
        K3Config.from_dict(read_json(locate(model, weights=False) / "config.json"))
    return locate(model)


def lacks_tokenizer(model: str | Path) -> bool:
    folder = Path(model)
    patterns = ("tokenizer*", "*.model", "vocab*")
    return folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in patterns)


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())  # given bytes, json accepts a byte-order mark
    except OSError as error:
        raise K3Error(f"{path} cannot be read: {error.strerror}. Download it again.") from None
    except ValueError as error:
        raise K3Error(
            f"{path} is not valid JSON: {error}. Correct it or download it again."
        ) from None
    if not isinstance(content, dict):
        raise K3Error(f"{path} must hold a JSON object. Download it again.")
    return content
