"""A checkpoint that has been checked against its config."""

import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

import torch
from torch import Tensor

from k3_kernels.formats import COLUMN_UNIT, Format, Matrix
from k3_plugin.checkpoint.foreign import refuse_foreign_tensors
from k3_plugin.checkpoint.index import open_shards
from k3_plugin.checkpoint.layout import FLOATS, TensorSlice, stored_tensors, tensor_slices
from k3_plugin.checkpoint.naming import match_names, short_name
from k3_plugin.checkpoint.shard import DTYPE_NAMES, DTYPES, Shard
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Placement

_EXPERT = re.compile(r"(.*\.experts)\.\d+\.w([123])\.weight")


class Checkpoint:
    """Reads weights by name. Opening it checks the headers against the config."""

    def __init__(self, folder: Path, config: K3Config) -> None:
        self._config, self._shards = config, open_shards(folder)
        slices = tensor_slices(config)
        self._surprises = _unexpected_formats(config, slices, self._shards)
        slices = self._as_stored(slices)
        _check_experts_agree(slices, self._surprises)
        wanted = stored_tensors(slices)
        try:
            self._stored_names = match_names(config, wanted, self._shards)
        except K3Error:
            refuse_foreign_tensors(self._shards)
            raise
        for name, part in wanted.items():
            stored_name = self._stored_names[name]
            check_tensor(self._shards[stored_name], stored_name, *part)

    def slices(self, placement: Placement | None = None) -> dict[str, TensorSlice]:
        """Lists what a rank loads, in the formats that the files hold."""
        return self._as_stored(tensor_slices(self._config, placement))

    def read(self, name: str, part: TensorSlice) -> Tensor | Matrix:
        """Returns a view of the mapped shard, so a rank touches only the pages that it uses."""
        if format := self._surprises.get(name, part.format):
            return self._read_packed(name, part, format)
        stored_name = self._stored_names[name]
        tensor = self._shards[stored_name].tensor(stored_name)
        if len(part.shape) == 1:
            tensor = tensor.flatten()
        if len(part.span) != tensor.shape[part.dim]:
            tensor = tensor.narrow(part.dim, part.span.start, len(part.span))
        # No kernel reads fp16, and fp32 holds it exactly.
        return tensor.float() if tensor.dtype == torch.float16 else tensor

    def _read_packed(self, name: str, part: TensorSlice, format: Format) -> Tensor | Matrix:
        def read(suffix: str) -> Tensor:
            stored_name = self._stored_names[f"{name}_{suffix}"]
            return self._shards[stored_name].part(stored_name)

        rows, columns = part.extent
        early, late = columns.start % format.column_unit, -columns.stop % COLUMN_UNIT
        try:
            if not (early or late):
                return format.view(read, rows, columns)
            if _EXPERT.fullmatch(name):
                raise K3Error(
                    f"{name} cannot be split inside a group of {format}. Use fewer ranks."
                )
            warnings.warn(
                f"A dense weight in {format} is held in fp32 wherever a rank's columns start or "
                "end inside a group.",
                stacklevel=1,
            )
            covering = range(columns.start - early, min(columns.stop + late, part.shape[1]))
            return format.view(read, rows, covering).decode()[:, early : early + len(columns)]
        except ValueError as error:
            raise K3Error(f"Weight {name} {error}. Download the checkpoint again.") from None

    def _as_stored(self, slices: dict[str, TensorSlice]) -> dict[str, TensorSlice]:
        for name in self._surprises.keys() & slices.keys():
            slices[name] = slices[name]._replace(format=self._surprises[name])
        return slices


def _unexpected_formats(
    config: K3Config, slices: dict[str, TensorSlice], stored: Iterable[str]
) -> dict[str, Format | None]:
    """Finds the weights that are packed though the config does not say so, and the reverse."""
    found: dict[str, Format | None] = {}
    for full_name in stored:
        if full_name.endswith((".weight", ".weight_packed")):
            name, packed, _ = short_name(full_name).partition("_packed")
            if (part := slices.get(name)) and bool(packed) != bool(part.format):
                module, can_pack = name.removesuffix(".weight"), packed and len(part.shape) == 2
                found[name] = config.quantization.format_of_packed(module) if can_pack else None
    return found


def _check_experts_agree(slices: dict[str, TensorSlice], surprises: Iterable[str]) -> None:
    """One kernel runs a layer's gates and ups, and one its downs."""
    first: dict[tuple[str, bool], str] = {}
    every = any(map(_EXPERT.fullmatch, surprises))  # if not, each is like its layer's first
    for name, part in slices.items():
        if (every or ".experts.0." in name) and (found := _EXPERT.fullmatch(name)):
            other = first.setdefault((found[1], found[2] == "2"), name)
            if part.format != slices[other].format:
                raise K3Error(
                    f"{name} is {part.format or 'not packed'}, but {other} is "
                    f"{slices[other].format or 'not packed'}. A layer's experts must all have one "
                    "format for w1 and w3, and one for w2. Quantise them alike."
                )


def check_tensor(
    shard: Shard, name: str, shape: tuple[int, ...], dtypes: Collection[torch.dtype] = FLOATS
) -> None:
    entry = shard.entries[name]
    if DTYPES.get(entry.dtype) not in dtypes:
        allowed = " or ".join(DTYPE_NAMES[dtype] for dtype in dtypes)
        problem = f"has dtype {entry.dtype}, but must be {allowed}"
    elif (entry.shape or (1,)) != shape and not _is_per_head(name, entry.shape, shape[0]):
        problem = f"has shape {list(entry.shape)}, but config.json calls for {list(shape)}"
    else:
        return
    raise K3Error(
        f"Tensor {name} in {shard.path} {problem}. "
        "Fetch the checkpoint again, with the config that belongs to it."
    )


def _is_per_head(name: str, shape: tuple[int, ...], heads: int) -> bool:
    """Accepts `A_log` padded past its heads, as in K3, or ready to broadcast (Kimi Linear)."""
    padded = len(shape) == 1 and shape[0] > heads
    return name.endswith(".A_log") and (padded or shape == (1, 1, heads, 1))
