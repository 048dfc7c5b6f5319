"""What can go wrong in the cache, and where. The values are metric labels, so they are public."""

from collections.abc import Iterable
from enum import StrEnum, auto


class Fault(StrEnum):
    """Why a read, write or look-up failed. docs/cache.md explains each."""

    CORRUPT = auto()
    GONE = auto()
    UNAUTHENTICATED = auto()
    TIMEOUT = auto()
    DISK_FULL = auto()
    READ_ONLY = auto()
    IO_ERROR = auto()
    UNAVAILABLE = auto()
    DAMAGED_INDEX = auto()
    REMOTE_DOWN = auto()
    REMOTE_REFUSED = auto()
    QUEUE_FULL = auto()
    TOO_LARGE = auto()
    NO_PAGES = auto()
    NO_MEMORY = auto()
    NOT_FINITE = auto()
    WEIGHTS_CHANGED = auto()
    INTERNAL = auto()


class Miss(StrEnum):
    """Why a look-up found nothing to restore, although nothing failed."""

    NOT_STORED = auto()
    NO_SNAPSHOT = auto()
    INCOMPLETE = auto()


class TierLabel(StrEnum):
    """Where something happened: a tier, fastest first, or an operation that spans the tiers."""

    RAM = auto()
    DISK = auto()
    REMOTE = auto()
    LOOKUP = auto()
    RESTORE = auto()

    @classmethod
    def slowest(cls, tiers: Iterable["TierLabel"]) -> "TierLabel":
        return max(tiers, key=list(cls).index)


class Source(StrEnum):
    """Where a prompt's tokens came from."""

    HOST = auto()
    RAM = auto()
    DISK = auto()
    REMOTE = auto()
    COMPUTED = auto()


class CacheError(Exception):
    """A fault with its details. It costs a recomputation, and never reaches the host."""

    def __init__(self, fault: Fault, detail: str) -> None:
        super().__init__(detail)
        self.fault = fault
        self.needs_rebuild = fault in (Fault.DAMAGED_INDEX, Fault.GONE)  # of the disk's index
