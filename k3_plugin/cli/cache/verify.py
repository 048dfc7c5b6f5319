"""Check every record's checksum. Exits with 1 if any is bad, or all need another secret.

k3 cache verify --dir /var/cache/k3 --repair
"""

import argparse
from dataclasses import asdict
from functools import partial

from k3_plugin.cli.cache import add_folder_argument, existing_cache, show
from k3_plugin.cli.reporting.text import progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_argument(parser)
    parser.add_argument("--repair", action="store_true", help="remove what cannot be restored")


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cache.admin.maintenance import verify

    with existing_cache(args) as (settings, folder):
        verdict = verify(folder, settings.secret, args.repair, partial(progress, label="records"))
    show(args, asdict(verdict))
    return 1 if verdict.bad or (verdict.under_another_secret and not verdict.good) else 0
