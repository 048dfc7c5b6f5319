"""The health of each tier of the cache. No record is changed, so servers may be running."""

import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
import psutil

from k3_plugin.cache.faults import CacheError, Fault
from k3_plugin.cache.format.regions import Kind, Region
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.tiers.folder import Folder, as_faults
from k3_plugin.cache.tiers.remote import RemoteTier
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.reporting.text import readable_size
from k3_plugin.errors import K3Error
from k3_plugin.system.machine import available_bytes

_NETWORK_FILE_SYSTEMS = ("nfs", "cifs", "smb", "lustre", "ceph", "9p", "fuse.")
_logger = logging.getLogger("k3")


def check_tiers() -> Iterator[Check]:
    try:
        settings = CacheSettings.from_environment()
    except K3Error as error:
        yield Check("cache", "failed", str(error), "Correct the variable, or unset it.")
        return
    if settings is None:
        yield Check("cache", "ok", "off; K3_CACHE_DIR turns it on")
        return
    yield _check_ram(settings.ram_bytes)
    try:
        with as_faults():
            yield _check_disk(settings)
    except CacheError as error:
        repairable = error.needs_rebuild
        remedy = "`k3 cache prune` rebuilds the index." if repairable else "Check its permissions."
        yield Check("cache disk", "failed", f"{settings.folder}: {error.fault} ({error})", remedy)
    if settings.remote:
        yield _check_remote(settings)


def _check_ram(budget: int | None) -> Check:
    available = available_bytes()
    asked = "the default share" if budget is None else readable_size(budget)
    detail = f"{asked} of the {readable_size(available)} free"
    if budget and budget > available:
        return Check("cache ram", "failed", detail, "Lower K3_CACHE_RAM.")
    return Check("cache ram", "ok", detail)


def _check_disk(settings: CacheSettings) -> Check:
    name, held = "cache disk", 0
    with closing(Folder(settings, Metrics(_logger))) as folder:
        if folder.path.exists():
            folder.check_index()
            with folder.reading() as index:
                held = index.total_bytes
    nearest = next(path for path in (folder.path, *folder.path.parents) if path.exists())
    free = shutil.disk_usage(nearest).free
    detail = f"{settings.folder} holds {readable_size(held)}, with {readable_size(free)} free"

    if not os.access(nearest, os.W_OK):
        remedy = "Give this user the right to write there, or choose another K3_CACHE_DIR."
        detail = f"{detail}, but {nearest} cannot be written"
        return Check(name, "warning" if held else "failed", detail, remedy)
    if (kind := _file_system(nearest)).startswith(_NETWORK_FILE_SYSTEMS):
        remedy = "The index needs a local disk. Share records through K3_CACHE_REMOTE."
        return Check(name, "warning", f"{detail}, on {kind}", remedy)
    if settings.disk_bytes and settings.disk_bytes > held + free:
        detail = f"{detail}, so a budget of {readable_size(settings.disk_bytes)} would fill it"
        return Check(name, "warning", detail, "Lower K3_CACHE_DISK, or free some space.")
    return Check(name, "ok", detail)


def _file_system(path: Path) -> str:
    real = path.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if real.is_relative_to(m.mountpoint)]
    return max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else ""


def _check_remote(settings: CacheSettings) -> Check:
    """Writes, reads and deletes a few bytes under a random key."""
    name, key, region = "cache remote", os.urandom(32), Region(Kind.PAGE, range(1))
    try:
        with closing(RemoteTier(settings, Metrics(_logger))) as remote:
            remote.write(key, region, np.frombuffer(key, np.uint8))
            intact = remote.read(key, region, len(key)).tobytes() == key
            remote.discard(key, region)
    except (CacheError, K3Error) as error:
        if isinstance(error, CacheError) and error.fault == Fault.REMOTE_REFUSED:
            remedy = "It can serve restores only. Check its free space and this user's rights."
            return Check(name, "warning", str(error), remedy)
        remedy = "Check that it runs, and the address and credentials in K3_CACHE_REMOTE."
        return Check(name, "failed", str(error), remedy)
    if not intact:
        return Check(name, "failed", f"{remote.address} returned other bytes", "Use another.")
    detail = f"{remote.address} stores and returns records"
    if settings.secret is None:
        remedy = "Set K3_CACHE_SECRET, or whoever can write there can forge a state."
        return Check(name, "warning", f"{detail}, which are not authenticated", remedy)
    return Check(name, "ok", detail)
