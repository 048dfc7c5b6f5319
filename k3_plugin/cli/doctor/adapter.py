"""Imports every module of an adapter and checks every reach, in a process of its own.

    python -m k3_plugin.cli.doctor.adapter k3_vllm REPORT

It writes what has moved in the host to the file `REPORT`, one line each.
"""

import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from pkgutil import walk_packages

from k3_plugin.hosts import reach


def find_moves(adapter: str) -> Iterator[str]:
    for module in walk_packages(import_module(adapter).__path__, f"{adapter}."):
        try:
            import_module(module.name)
        except reach.MovedError as error:
            yield str(error)
        except Exception as error:
            yield f"{type(error).__name__}: {error}".splitlines()[0]
    for declared in sorted(reach.DECLARED):
        try:
            reach.check(declared)
        except reach.MovedError as error:
            yield str(error)


if __name__ == "__main__":
    Path(sys.argv[2]).write_text("\n".join(dict.fromkeys(find_moves(sys.argv[1]))))
