"""Builds one rank's model from a checkpoint."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from logging import Logger
from pathlib import Path

import torch

from k3_kernels.kernel_set import KernelSet
from k3_plugin.checkpoint.index import forget_index
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.checkpoint.rounded import Rounder, Shelf
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, Placement, check_degrees
from k3_plugin.model.source import Source
from k3_plugin.model.stack import K3Model
from k3_plugin.serving.local_weights import local_weights
from k3_plugin.serving.numerics import Numerics, check_dtype
from k3_plugin.serving.plan import Plan
from k3_plugin.serving.recorded_steps import RecordingModel
from k3_plugin.serving.rounding import find_shelf, rounded_weights
from k3_plugin.serving.vision import ImageEncoder, Vision, load_image_encoder


def load_rank(
    plan: Plan,
    placement: Placement,
    device: torch.device,
    collectives: Collectives,
    logger: Logger,
    images: bool = False,
) -> tuple[K3Model, ImageEncoder | None]:
    """Loads what one rank holds under a plan. The first stage also loads the vision tower."""
    stored, (kernels, fallback) = plan.model, plan.selection
    build = partial(RecordingModel, logger=logger) if kernels.name == "cpu" else K3Model
    local = local_weights(plan, placement, logger)
    model = load_model(
        stored.folder,
        stored.config,
        kernels,
        device,
        plan.host.dtype,
        placement,
        collectives,
        plan.numerics,
        lambda source: build(local.under(source, plan.numerics) if local else source),
        find_shelf(plan.settings, logger),
    )
    if local:
        local.report(logger)
    encode_image = None
    if images and model.is_first:
        tower = Vision.read(stored.folder, stored.raw_config).config
        encode_image = load_image_encoder(stored.folder, tower, model)
    forget_index()
    if fallback or placement.tensor.rank == 0:  # each stage may be on another machine
        plan.announce(logger)
    return model, encode_image


def reload_refused() -> K3Error:
    return K3Error("k3-plugin cannot replace its weights while it runs. Restart the engine.")


def load_model(
    folder: Path,
    config: K3Config,
    kernels: KernelSet,
    device: torch.device,
    dtype: torch.dtype,
    placement: Placement | None = None,
    collectives: Collectives | None = None,
    numerics: Numerics | None = None,
    build: Callable[[Source], K3Model] = K3Model,
    shelf: Shelf | None = None,
) -> K3Model:
    """Loads a rank's model. With no `shelf`, weights that are rounded take private memory."""
    placement = placement or Placement(range(config.num_layers))
    numerics, collectives = numerics or Numerics(), collectives or Collectives()
    placement = replace(placement, splits_common=collectives.shared is not None)
    check_dtype(dtype)
    numerics.check_device(device.type)
    check_degrees(config, placement.tensor.ranks, placement.expert_groups)
    checkpoint = Checkpoint(folder, config)
    parts = checkpoint.slices(placement)
    rounder = Rounder(numerics.projections, kernels, checkpoint.read, parts)
    return build(
        Source(
            config=config,
            placement=placement,
            collectives=numerics.collectives(collectives, placement.tensor.ranks),
            kernels=numerics.kernels(kernels),
            device=device,
            dtype=dtype,
            read=lambda name: checkpoint.read(name, parts[name]),
            rounded=rounded_weights(rounder, folder, shelf, placement.tensor.rank == 0),
        )
    )
