"""Finds a checkpoint's folder, and the files in it."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from k3_plugin.checkpoint.shard import Shard
from k3_plugin.errors import K3Error

INDEX = "model.safetensors.index.json"
_OPTIONAL_FILES = ("*config.json", "tiktoken.model", INDEX)
_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")


def locate(
    model: str | Path,
    revision: str | None = None,
    cache_dir: str | None = None,
    token: str | bool | None = None,
    weights: bool = True,
) -> Path:
    """`model` is a folder, or a name on the Hugging Face Hub, which is downloaded."""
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


def peek_config(model: str, revision: str | None) -> dict[str, Any]:
    """Any model's config.json. Empty if it cannot be read, which is left for the host to report."""
    from transformers import PreTrainedConfig

    try:
        return PreTrainedConfig.get_config_dict(model, revision=revision)[0]
    except (OSError, ValueError):
        return {}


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


def open_shards(folder: Path, prefixes: tuple[str, ...] = ("",)) -> dict[str, Shard]:
    """The shard of each tensor. An index spares opening those with no name under `prefixes`."""
    if (folder / INDEX).exists():
        return _open_indexed(folder, prefixes)

    holders: dict[str, Shard] = {}
    for shard in map(Shard, _unindexed_files(folder)):
        for name in shard.entries:
            if (other := holders.setdefault(name, shard)) is not shard:
                raise K3Error(
                    f"Tensor {name} is in both {other.path} and {shard.path}. "
                    f"Remove the file that does not belong, or restore {INDEX}."
                )
    return holders


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise K3Error(f"{folder / INDEX} has no usable weight_map. Download it again.")
    return files


def _open_indexed(folder: Path, prefixes: tuple[str, ...]) -> dict[str, Shard]:
    files = {name: file for name, file in read_index(folder).items() if name.startswith(prefixes)}
    names = sorted(set(files.values()))
    if outside := [file for file in names if Path(file).is_absolute() or ".." in Path(file).parts]:
        raise K3Error(
            f"{folder / INDEX} names {outside[0]}, outside its folder. Download it again."
        )

    shards = {file: Shard(folder / file) for file in names}
    for name, file in files.items():
        if name not in shards[file].entries:
            raise K3Error(
                f"{folder / file} lacks tensor {name}, which {INDEX} puts there. "
                "Download both again."
            )
    return {name: shards[file] for name, file in files.items()}


def _unindexed_files(folder: Path) -> list[Path]:
    if (folder / "model.safetensors").exists():
        return [folder / "model.safetensors"]
    # Hidden files are macOS metadata or unfinished copies.
    files = sorted(path for path in folder.glob("*.safetensors") if not path.name.startswith("."))
    if not files:
        raise K3Error(f"{folder} holds no .safetensors file. Download the weights into it.")
    if numbered := _NUMBERED.fullmatch(files[0].name):
        stem, number, ending, total = numbered.groups()
        first = min(int(number), 1)
        for n in range(first, first + int(total)):
            if (path := folder / f"{stem}{n:0{len(number)}}{ending}") not in files:
                raise K3Error(f"{path} is missing. Download it again.")
    return files
