"""Delete all that one cache_salt stored. Exits with 1 if records of no known owner are left.

k3 cache forget --salt tenant-7 --dir /var/cache/k3
"""

import argparse

from k3_plugin.cache.metrics import Metrics
from k3_plugin.cli.cache import add_folder_argument, existing_cache, logger, show
from k3_plugin.errors import K3Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder_argument(parser)
    parser.add_argument("--salt", required=True, help="the requests' cache_salt")
    parser.add_argument(
        "--and-unattributed", action="store_true", help="also delete what has no known owner"
    )


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cache.admin.forget import forget

    if not args.salt:  # as an unset shell variable gives
        raise K3Error("--salt is empty. Give the cache_salt that the requests carried.")
    with existing_cache(args) as (settings, folder):
        disk, remote = forget(settings, folder, Metrics(logger), args.salt, args.and_unattributed)
    tiers = {"disk": disk} | ({"remote": remote} if remote else {})
    unattributed = {name: tally.unattributed for name, tally in tiers.items()}
    deleted = {name: tally.deleted for name, tally in tiers.items()}
    show(args, {"deleted_records": deleted, "unattributed_records": unattributed})
    if not remote:
        logger.warning("K3_CACHE_REMOTE is not set, so no remote tier was searched.")
    if any(unattributed.values()):
        logger.warning(
            "The unattributed records may be this salt's too. They were stored by an older "
            "release, under another K3_CACHE_SECRET, or before the index was rebuilt. "
            "--and-unattributed deletes them."
        )
        return 1
    return 0
