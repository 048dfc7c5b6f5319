"""Remembers the untested host versions that have passed `k3 doctor`'s trial."""

import json
from pathlib import Path

from k3_plugin.errors import K3Error
from k3_plugin.system.private_files import (
    make_private_folder,
    user_cache_folder,
    write_private_file,
)

FORMAT = 1


def record_path(package: str, version: str) -> Path:
    return user_cache_folder() / "trials" / f"{package}-{version}.json"


def has_passed(package: str, version: str) -> bool:
    try:
        return json.loads(record_path(package, version).read_bytes()) == _record(package, version)
    except (OSError, ValueError, RuntimeError):  # the last if there is no home folder
        return False


def remember_pass(package: str, version: str) -> None:
    path = record_path(package, version)
    try:
        make_private_folder(path.parent)
        write_private_file(path, json.dumps(_record(package, version)).encode())
    except OSError as error:
        raise K3Error(
            f"{package} {version} passed its trial, but that could not be recorded: {error}. "
            "Point XDG_CACHE_HOME at a writable folder, or set K3_PLUGIN=on."
        ) from None


def _record(package: str, version: str) -> dict[str, object]:
    return {"format": FORMAT, "package": package, "version": version}
