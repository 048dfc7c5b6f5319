"""Check every record's checksum. Exits with 1 if any is bad, or all need another secret.

k3 cache verify --dir /var/cache/k3 --repair
"""

import argparse
from dataclasses import asdict
from functools import partial

from k3_plugin.cli.cache_common import add_folder_argument, existing_cache, show


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_argument(parser)
    parser.add_argument(
        "--repair", action="store_true", help="remove bad records, and what needs them"
    )


def run(args: argparse.Namespace) -> int:
    from tqdm import tqdm

    from k3_plugin.cache.maintenance import verify

    with existing_cache(args) as (settings, folder):
        progress = partial(tqdm, unit=" records", disable=None, leave=False)
        verdict = verify(folder, settings.secret, args.repair, progress)
    show(args, asdict(verdict))
    return 1 if verdict.bad or (verdict.under_another_secret and not verdict.good) else 0
