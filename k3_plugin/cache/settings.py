"""Parses the `K3_CACHE_*` variables. Nothing else in the cache reads the environment."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from k3_plugin.errors import K3Error

VALKEY_SCHEMES = ("valkey", "valkeys", "redis", "rediss")
_MIN_SECRET_LENGTH = 16
_S3_ENDPOINTS = ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3")
_SIZE = re.compile(r"(\d+(?:\.\d+)?|\.\d+)\s*(?:([kmgtp])(i?))?b?", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class CacheSettings:
    folder: Path
    ram_bytes: int | None = None
    disk_bytes: int | None = None
    remote: str | None = field(default=None, repr=False)  # may hold a password
    secret: str | None = field(default=None, repr=False)
    timeout: float = 10.0
    s3_endpoints: tuple[str, ...] = ()  # those that the S3 client will find in `AWS_*`
    metrics_address: tuple[str, int] = ("127.0.0.1", 9731)  # for a host that cannot serve them
    weight_bytes: int = 0  # of mapped weights that must stay in memory, though it counts as free

    def ram_budget(self, available: int) -> int:
        """Returns the size of the RAM tier, for all of a server's ranks together."""
        if self.ram_bytes is not None:
            return self.ram_bytes
        return max(0, min(available // 16, (available - self.weight_bytes) // 8))

    @classmethod
    def from_environment(cls, folder: str | None = None) -> "CacheSettings | None":
        """Return the settings, or None if the cache is off. A host's flag may give the `folder`."""
        given = {name: value.strip() for name, value in os.environ.items() if value.strip()}
        ram, disk = _budget(given, "K3_CACHE_RAM"), _budget(given, "K3_CACHE_DISK")
        remote, secret, timeout = _remote(given), given.get("K3_CACHE_SECRET"), _timeout(given)
        if secret is not None and len(secret) < _MIN_SECRET_LENGTH:
            raise K3Error(f"K3_CACHE_SECRET must have at least {_MIN_SECRET_LENGTH} characters.")
        if not (folder := folder or given.get("K3_CACHE_DIR")):
            if remote:
                raise K3Error("K3_CACHE_REMOTE needs K3_CACHE_DIR too: records pass through it.")
            return None
        try:
            path = Path(folder).expanduser().absolute()
        except (RuntimeError, TypeError) as error:
            raise K3Error(f"K3_CACHE_DIR must name a folder, not {folder!r}: {error}") from None
        if blocking := next((p for p in (path, *path.parents) if os.path.isfile(p)), None):  # noqa: PTH113
            raise K3Error(f"K3_CACHE_DIR must name a folder, but {blocking} is a file.")
        endpoints = tuple(filter(None, map(os.environ.get, _S3_ENDPOINTS)))
        return cls(path, ram, disk, remote, secret, timeout, endpoints, _metrics_address(given))


def parse_size(text: str, name: str) -> int:
    """Return a size in bytes. `8GB` and `8g` are decimal; `8GiB` and `8Gi` are binary."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise K3Error(f"{name}={text!r} is not a size. Write it like 8GB, 1.5 TiB or 512m.")
    number, prefix, binary = match.groups()
    power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
    return round(float(number) * (1024 if binary else 1000) ** power)


def _budget(given: Mapping[str, str], name: str) -> int | None:
    if name not in given:
        return None
    size, may_be_off = parse_size(given[name], name), name == "K3_CACHE_RAM"
    if size < 64_000 and not (size == 0 and may_be_off):
        raise K3Error(f"{name}={given[name]!r} is only {size} bytes. Give a unit, as in 8GB.")
    return size


def _remote(given: Mapping[str, str]) -> str | None:
    if (url := given.get("K3_CACHE_REMOTE")) is None:
        return None
    try:
        parts = urlsplit(url)
        sound = parts.scheme in (*VALKEY_SCHEMES, "s3") and parts.hostname and parts.port != 0
        sound = sound and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        sound = False
    if not sound:  # the value is not shown, as it may hold a password
        raise K3Error(
            "K3_CACHE_REMOTE is not valid. Write it like valkey://[:password@]host:port, "
            "redis://... or s3://bucket/prefix, with any of /?#@ in a password percent-encoded."
        )
    if parts.scheme == "s3" and "@" in parts.netloc:
        raise K3Error("K3_CACHE_REMOTE must not hold S3 keys. Put them in the AWS_* variables.")
    # Someone who changed such a part in place of the prefix would be given stale records.
    if parts.fragment or (parts.scheme == "s3" and parts.query):
        sign = "#" if parts.fragment else "?"
        raise K3Error(f"K3_CACHE_REMOTE has no use for what follows {sign}. A prefix follows /.")
    return url


def _metrics_address(given: Mapping[str, str]) -> tuple[str, int]:
    default_host, default_port = CacheSettings.metrics_address
    text = given.get("K3_CACHE_METRICS", str(default_port))
    host, _, port = text.rpartition(":")
    if "/" in host or not re.fullmatch(r"[0-9]{1,5}", port) or not 0 < int(port) < 1 << 16:
        raise K3Error(f"K3_CACHE_METRICS={text!r} must be a port, or an address like 0.0.0.0:9731.")
    return host.strip("[]") or default_host, int(port)


def _timeout(given: Mapping[str, str]) -> float:
    text = given.get("K3_CACHE_TIMEOUT", str(CacheSettings.timeout))
    try:
        seconds = float(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < math.inf:
        raise K3Error(f"K3_CACHE_TIMEOUT={text!r} must be a number of seconds above 0.")
    return seconds
