"""Gives a rank its rounded weights: from files where it can, and else in private memory.

The files' modules are imported only where they are used, so that exact weights load without the
packages that they need. `python -m benchmarks.gpu` runs on machines that lack them.
"""

import os
from collections.abc import Callable
from logging import Logger
from pathlib import Path

from k3_kernels.linear.rounded import Rounded
from k3_plugin.checkpoint.rounded import Rounder, Shelf, rounded_bytes
from k3_plugin.errors import K3Error
from k3_plugin.serving.settings import Settings
from k3_plugin.system.machine import available_bytes
from k3_plugin.system.private_files import make_private_folder, user_cache_folder


def rounded_folder(settings: Settings) -> Path:
    named = settings.rounded_dir
    return Path(named).expanduser() if named else user_cache_folder() / "rounded"


def find_shelf(settings: Settings, logger: Logger) -> Shelf | None:
    """Returns where the settings keep rounded weights, unless that is in memory."""
    if settings.projections == "exact" or settings.rounds_into_memory:
        return None
    try:
        folder = rounded_folder(settings)
        if settings.rounded_dir:
            return Shelf(folder, logger)
        make_private_folder(folder)
        if os.access(folder, os.W_OK):
            # int8 must start wherever it would with no files.
            return Shelf(folder, logger, is_optional=settings.projections == "int8")
        problem = f"{folder} is read-only"
    except (OSError, RuntimeError) as error:  # the latter if there is no such home folder
        problem = str(error)
    advice = "Set K3_ROUNDED_DIR to a folder that can keep them"
    logger.warning("The projections are rounded into memory (%s). %s.", problem, advice)
    return None


def rounded_weights(
    rounder: Rounder, checkpoint: Path, shelf: Shelf | None, shows_progress: bool
) -> Callable[[str], Rounded | None] | None:
    if rounder.projections == "exact":
        return None
    if shelf:
        from k3_plugin.checkpoint.fingerprint import file_stamps
        from k3_plugin.checkpoint.rounded.folder import RoundedFiles

        files = RoundedFiles(rounder, shelf, file_stamps(checkpoint), shows_progress)
        try:
            return files.open()
        except K3Error as error:
            if not shelf.is_optional:
                raise
            shelf.logger.warning("%s This time they are rounded into memory.", error)
    needed = sum(rounded_bytes(rounder.projections, *named) for named in rounder.slices.items())
    if needed > (available := available_bytes()):
        raise K3Error(
            f"K3_PROJECTIONS={rounder.projections} needs {needed / 2**30:.1f} GiB of memory for "
            f"this rank, and {available / 2**30:.1f} GiB is available. Set K3_ROUNDED_DIR to a "
            "folder, from which the rounded weights can be mapped."
        )
    return rounder
