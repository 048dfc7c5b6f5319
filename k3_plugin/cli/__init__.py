"""The `k3` command. A subcommand imports heavy packages only when it runs, so --help is quick."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from k3_plugin.errors import K3Error

# "eval recall" is the module `eval_recall`, and "cache stats" is `cache.stats`. Each has
# `add_arguments(parser)`, `run(args)`, and a docstring of a summary, a blank line and examples.
COMMANDS = (
    "doctor",
    "plan",
    "verify",
    "eval recall",
    "inspect",
    "bench",
    "cache stats",
    "cache verify",
    "cache prune",
    "cache forget",
    "cache explain",
    "cache simulate",
)
_GROUPS = {"eval": "Measure a server's answers.", "cache": "Look after the tiered cache."}


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a plain locale must not lose a long run's result
    logging.basicConfig(format="%(message)s")
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:  # nohup ignores SIGHUP
            signal.signal(number, _interrupt)
    try:
        return args.run(args)
    except K3Error as error:
        print(f"k3: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt as interrupt:
        return 128 + next(iter(interrupt.args), signal.SIGINT)
    except BrokenPipeError:  # as under `| head`. Python would fail again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:  # a file that a flag names cannot be read or written
        cause = f"{error.filename}: {error.strerror}" if error.filename else error
        print(f"k3: {cause}", file=sys.stderr)
        return 2


def _interrupt(number: int, _frame: object) -> None:
    """Unwinds as Ctrl-C does, so that a command stops its servers and keeps its results."""
    raise KeyboardInterrupt(number)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="k3", description="Tools for serving Kimi K3 with k3-plugin."
    )
    groups = {"": parser.add_subparsers(required=True, metavar="COMMAND")}
    for words in COMMANDS:
        group, _, name = words.rpartition(" ")
        if group not in groups:
            parent = groups[""].add_parser(group, help=_GROUPS[group], description=_GROUPS[group])
            groups[group] = parent.add_subparsers(required=True, metavar="COMMAND")
        module = import_module(f"{__name__}.{words.replace('cache ', 'cache.').replace(' ', '_')}")
        summary, _, examples = (module.__doc__ or "").partition("\n\n")
        command = groups[group].add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"example:\n{examples}",
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object")
        command.set_defaults(run=module.run)
    return parser
