"""Names the *marks*: empty values that a remote tier keeps beside a key's records.

A remote tier has no index. Marks say whose a key is, and where to look for snapshots. Readers pass
over any name that they do not know, so each mark's name carries its own version.
"""

import re
from collections.abc import Collection

from blake3 import blake3

from k3_plugin.cache.format.keys import secret_key

# A prompt is cut into spans of this many pages. A span's first page is its *anchor*.
SPAN_PAGES = 64
# On an anchor: each snapshot in this span has a hint here.
HINTED = "m1.hinted"
_HINT = re.compile(r"m1\.snapshot\.(\d{1,9})", re.ASCII)
_OWNER = "m1.owner."


def anchor_of(depth: int) -> int:
    """Return the place in a chain of the anchor for the page at `depth`."""
    return (depth - 1) // SPAN_PAGES * SPAN_PAGES


def hint(depth: int) -> str:
    """Return the mark which says that some prompt through an anchor has a snapshot at `depth`."""
    return f"m1.snapshot.{depth}"


def hinted_depths(names: Collection[str]) -> set[int]:
    return {int(match[1]) for name in names if (match := _HINT.fullmatch(name))}


def owner(salt: str, secret: str | None) -> str:
    """Return the mark of a `cache_salt`, which does not show it. No salt is the empty one."""
    text = b"k3-cache 1 owner " + salt.encode(errors="surrogatepass")
    return any_owner(secret) + blake3(text, key=secret_key(secret)).hexdigest(16)


def any_owner(secret: str | None) -> str:
    """Return how each owner's mark starts under this secret. Others' cannot be told apart."""
    return f"{_OWNER}{blake3(b'id', key=secret_key(secret)).hexdigest(8)}."
