"""Imports every module of an adapter and checks every reach, in a process of its own.

    python -m k3_plugin.cli.doctor.adapter k3_vllm REPORT

It writes what has moved in the host to the file `REPORT`, one line each.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

from k3_plugin.hosts import reach


def find_moves(adapter: str) -> Iterator[str]:
    for check in _checks(adapter):
        try:
            check()
        except reach.MovedError as error:
            yield str(error)
        except Exception as error:
            yield f"{type(error).__name__}: {error}".splitlines()[0]


def _checks(adapter: str) -> Iterator[Callable[[], object]]:
    modules = [each.name for each in walk_packages(import_module(adapter).__path__, f"{adapter}.")]
    for module in modules:  # one may need a stand-in that a later one declares
        with suppress(Exception):
            import_module(module)
    yield from reach.STAND_INS
    for module in modules:
        yield partial(import_module, module)
    for declared in sorted(reach.DECLARED):
        yield partial(reach.check, declared)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(dict.fromkeys(find_moves(sys.argv[1]))))
