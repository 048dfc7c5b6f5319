"""A checkpoint that has been checked against its config."""

from pathlib import Path

import torch
from torch import Tensor

from k3_plugin.checkpoint.index import open_shards
from k3_plugin.checkpoint.layout import TensorSlice, tensor_slices
from k3_plugin.checkpoint.naming import match_names
from k3_plugin.checkpoint.shard import Shard
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config

_FLOATS = ("BF16", "F32", "F16")


class Checkpoint:
    """Reads tensors by name. Opening it checks the headers against the config."""

    def __init__(self, folder: Path, config: K3Config) -> None:
        self._shards = open_shards(folder)
        wanted = tensor_slices(config)
        self._stored_names = match_names(config, wanted, self._shards)
        for name, part in wanted.items():
            stored_name = self._stored_names[name]
            check_tensor(self._shards[stored_name], stored_name, part.shape, part.packed)

    def read(self, name: str, part: TensorSlice) -> Tensor:
        """Returns a view of the mapped shard, so a rank touches only the pages that it uses."""
        stored_name = self._stored_names[name]
        tensor = self._shards[stored_name].tensor(stored_name)
        if len(part.shape) == 1:
            tensor = tensor.flatten()
        if len(part.span) != tensor.shape[part.dim]:
            tensor = tensor.narrow(part.dim, part.span.start, len(part.span))
        # No kernel reads fp16, and fp32 holds it exactly.
        return tensor.float() if tensor.dtype == torch.float16 else tensor


def check_tensor(shard: Shard, name: str, shape: tuple[int, ...], packed: bool = False) -> None:
    entry = shard.entries[name]
    dtypes = ("U8",) if packed else _FLOATS
    if entry.dtype not in dtypes:
        problem = f"has dtype {entry.dtype}, but must be {' or '.join(dtypes)}"
    elif entry.shape != shape and not _is_per_head(name, entry.shape, shape[0]):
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
