"""Says how much of a prompt the cache would restore, and why no more."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import NamedTuple

from k3_plugin.cache.keys import Identity, extend_page_hashes
from k3_plugin.cache.lookup import Found, Lookup
from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.store import Store


class Explanation(NamedTuple):
    restored_tokens: int
    cause: str
    detail: str


def explain(store: Store, tokens: Sequence[int], salt: str | None = None) -> Explanation:
    hashes = _hashes(tokens, salt)
    if not hashes:
        return Explanation(0, "too_short", f"A prompt needs more than {PAGE_TOKENS} tokens.")
    chain = store.keys(hashes)
    found = Lookup(store).find(chain)
    restored = found.snapshot * PAGE_TOKENS
    if found.snapshot == len(chain):
        return Explanation(restored, "hit", "Every whole page before its last token is stored.")
    if found.miss not in ("", "not_stored", "no_snapshot", "incomplete"):
        return Explanation(0, found.miss, "A tier failed; the warning above says how.")

    with store.disk.folder.reading() as index:
        evicted = {key for (key,) in index.db.execute("SELECT key FROM evicted")}
        identities = [Identity.from_json(text) for text in index.identities()]

        def starts(identity: Identity, page_hashes: list[bytes]) -> bool:
            return index.node(identity.keys(page_hashes[:1], store.settings.secret)[0]) is not None

        if depths := [n for n in range(found.snapshot, len(chain)) if chain[n] in evicted]:
            at = (depths[-1] + 1) * PAGE_TOKENS
            return Explanation(
                restored, "evicted", f"Its snapshot at token {at} was evicted. Raise K3_CACHE_DISK."
            )
        if found.pages:
            return Explanation(restored, *_why_not_further(found))
        if salt and starts(store.identity, _hashes(tokens, None)):
            return Explanation(0, "other_salt", "It is stored only with no cache_salt.")
        if other := next((identity for identity in identities if starts(identity, hashes)), None):
            cause, detail = _difference(store.identity, other)
            return Explanation(0, cause, detail)
    return Explanation(
        0,
        "not_stored",
        f"No stored prompt has its first {PAGE_TOKENS} tokens, with this cache_salt and secret.",
    )


def _hashes(tokens: Sequence[int], salt: str | None) -> list[bytes]:
    hashes: list[bytes] = []
    extend_page_hashes(hashes, tokens[:-1], salt)  # the last token must be run, for its logits
    return hashes


def _why_not_further(found: Found) -> tuple[str, str]:
    shared = found.pages * PAGE_TOKENS
    if found.miss == "incomplete":
        return (
            found.miss,
            "Its snapshot lacks some layers or heads: a rank has not written its part.",
        )
    if found.snapshot == found.pages:
        return (
            "diverges",
            f"No stored prompt shares its tokens {shared} to {shared + PAGE_TOKENS - 1}.",
        )
    return (
        "no_snapshot",
        f"Its first {shared} tokens have pages, but no KDA snapshot was taken there.",
    )


def _difference(ours: Identity, theirs: Identity) -> tuple[str, str]:
    if ours.weights != theirs.weights:
        return (
            "other_weights",
            f"It is stored for weights {theirs.weights[:16]}, not {ours.weights[:16]}.",
        )
    mine, other = ({**x.config, "dtype": x.dtype, **asdict(x.layout)} for x in (ours, theirs))
    changes = [
        f"{name}={other.get(name)} (not {value})"
        for name, value in mine.items()
        if other.get(name) != value
    ]
    cause = "other_config" if ours.config != theirs.config else "other_dtype"
    return cause, f"It is stored with {', '.join(changes)}."
