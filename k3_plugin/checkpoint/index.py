"""Finds the shard that holds each tensor, through the checkpoint's index if it has one."""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

from k3_plugin.checkpoint.folder import INDEX, read_json
from k3_plugin.checkpoint.shard import Shard
from k3_plugin.errors import K3Error

_NUMBERED = re.compile(r"(.*-)(\d+)(-of-(\d+)\.safetensors)")


def open_shards(folder: Path, prefixes: tuple[str, ...] = ("",)) -> dict[str, Shard]:
    """Returns the shard of each tensor. With an index, only names under `prefixes` are opened."""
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


def read_index(folder: Path) -> Mapping[str, str]:
    """Returns the file of each tensor. K3 has half a million, so the last index read is kept."""
    stat = (folder / INDEX).stat()
    return _parse_index(folder / INDEX, stat.st_ino, stat.st_size, stat.st_ctime_ns)


def forget_index() -> None:
    _parse_index.cache_clear()


@lru_cache(maxsize=1)
def _parse_index(path: Path, *_stamps: int) -> Mapping[str, str]:
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise K3Error(f"{path} has no usable weight_map. Download it again.")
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
