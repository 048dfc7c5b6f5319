"""Show what a cache folder holds, and how much it may hold.

k3 cache stats --dir /var/cache/k3
"""

import argparse

from k3_plugin.cli.cache import add_folder_argument, existing_cache, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_argument(parser)


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cache.admin.maintenance import statistics

    with existing_cache(args) as (settings, folder):
        show(args, statistics(folder, settings.disk_bytes))
    return 0
