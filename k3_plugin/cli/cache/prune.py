"""Evict down to a size or an age, and remove whatever can never be restored.

k3 cache prune --dir /var/cache/k3 --max-size 200GB --unused-days 30
"""

import argparse

from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.cache import add_folder_argument, existing_cache, show
from k3_plugin.errors import K3Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_argument(parser)
    parser.add_argument("--max-size", help="such as 200GB; 0 empties it (default: K3_CACHE_DISK)")
    parser.add_argument("--unused-days", type=float, help="evict what was not used for this long")


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cache.admin.maintenance import prune

    if args.unused_days is not None and not args.unused_days >= 0:
        raise K3Error(f"--unused-days must be 0 or more, not {args.unused_days}.")
    with existing_cache(args) as (settings, folder):
        size = args.max_size
        limit = settings.disk_bytes if size is None else parse_size(size, "--max-size")
        freed = prune(folder, limit, args.unused_days and args.unused_days * 86400)
        with folder.reading() as index:
            show(args, {"freed_bytes": freed, "bytes": index.total_bytes})
    return 0
