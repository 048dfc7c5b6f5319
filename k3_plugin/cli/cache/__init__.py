"""What the cache subcommands share."""

import argparse
import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from k3_plugin.cache.faults import CacheError, Fault
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cli.reporting.text import readable_size
from k3_plugin.errors import K3Error

if TYPE_CHECKING:
    from k3_plugin.cache.tiers.folder import Folder

logger = logging.getLogger("k3")


def add_folder_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dir", help="the cache folder (default: K3_CACHE_DIR)")


@contextmanager
def existing_cache(args: argparse.Namespace) -> Iterator[tuple[CacheSettings, "Folder"]]:
    from k3_plugin.cache.tiers.folder import Folder, as_faults

    if (settings := CacheSettings.from_environment(args.dir)) is None:
        raise K3Error("Name the cache folder with --dir or K3_CACHE_DIR.")
    folder = Folder(settings, Metrics(logger))
    try:
        with as_faults():
            if not folder.path.is_dir():
                raise K3Error(f"{settings.folder} holds no cache. A server makes one as it starts.")
        yield settings, folder
    except CacheError as error:
        if error.fault in (Fault.REMOTE_DOWN, Fault.REMOTE_REFUSED):
            raise K3Error(f"The remote tier failed ({error}). Run this again later.") from None
        remedy = " `k3 cache prune` rebuilds the index." if error.needs_rebuild else ""
        raise K3Error(f"{settings.folder}: {error.fault} ({error}).{remedy}") from None
    finally:
        folder.close()


def show(args: argparse.Namespace, facts: Mapping[str, Any]) -> None:
    if args.json:
        print(json.dumps(facts))
        return
    for name, value in facts.items():
        if isinstance(value, Mapping):
            value = [f"{key}: {entry}" for key, entry in value.items()]
        if isinstance(value, list):
            value = ("\n" + " " * 22).join(map(str, value)) or "none"
        elif name.endswith("bytes"):
            value = readable_size(value)
        print(f"{name.replace('_', ' '):21} {value}")
