"""Builds one rank's model from a checkpoint."""

from pathlib import Path

import torch

from k3_kernels.kernel_set import KernelSet
from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, Placement, check_degrees
from k3_plugin.model.source import Source
from k3_plugin.model.stack import K3Model
from k3_plugin.serving.numerics import Numerics


def check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.bfloat16, torch.float32):
        name = str(dtype).removeprefix("torch.")
        raise K3Error(f"The model cannot run in {name}. Pass --dtype bfloat16 or --dtype float32.")


def load_model(
    folder: Path,
    config: K3Config,
    kernels: KernelSet,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None = None,
    collectives: Collectives | None = None,
    numerics: Numerics | None = None,
) -> K3Model:
    placement = placement or Placement(range(config.num_layers))
    numerics = numerics or Numerics()
    check_dtype(dtype)
    numerics.check_device(device.type)
    check_degrees(config, placement.tensor.ranks, placement.expert_groups)
    checkpoint, parts = Checkpoint(folder, config), tensor_slices(config, placement)
    numerics.check_memory(parts)
    return K3Model(
        Source(
            config=config,
            placement=placement,
            collectives=numerics.collectives(collectives or Collectives(), placement.tensor.ranks),
            kernels=numerics.kernels(kernels),
            device=device,
            dtype=dtype,
            read=lambda name: checkpoint.read(name, parts[name]),
            int8=numerics.int8,
        )
    )
