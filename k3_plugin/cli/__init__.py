"""The `k3` command. Each subcommand imports what it needs only when it runs."""

import argparse
import logging
import sys
from collections.abc import Sequence

from k3_plugin.cli import cache_explain, cache_prune, cache_simulate, cache_stats, cache_verify
from k3_plugin.errors import K3Error

_CACHE_COMMANDS = {
    "stats": cache_stats,
    "verify": cache_verify,
    "prune": cache_prune,
    "explain": cache_explain,
    "simulate": cache_simulate,
}


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="k3", description="Tools for serving Kimi K3 with k3-plugin."
    )
    groups = parser.add_subparsers(required=True, metavar="COMMAND")
    cache = groups.add_parser("cache", help="look after the tiered cache").add_subparsers(
        required=True, metavar="COMMAND"
    )
    for name, module in _CACHE_COMMANDS.items():
        summary, _, example = (module.__doc__ or "").partition("\n\n")
        command = cache.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n{example}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)

    args = parser.parse_args(arguments)
    logging.basicConfig(format="%(message)s")
    try:
        return args.run(args)
    except K3Error as error:
        print(f"k3: {error}", file=sys.stderr)
        return 2
