"""Says how much of a prompt the cache would restore, and why no more."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from k3_plugin.cache.faults import Fault, Miss
from k3_plugin.cache.format.arrays import PAGE_TOKENS, Array, Draft, Layout
from k3_plugin.cache.format.keys import extend_page_hashes, following_tokens, page_keys
from k3_plugin.cache.format.regions import Kind
from k3_plugin.cache.tiers.folder import Folder
from k3_plugin.cache.transfer.lookup import Lookup, Match
from k3_plugin.cache.transfer.store import Store

_MAX_LOOKAHEAD = 16
# The causes which show that the prompt's keys were worked out as its server did.
_KNOWN = ("evicted", "other_salt", Miss.NO_SNAPSHOT, Miss.INCOMPLETE)


class Explanation(NamedTuple):
    restored_tokens: int
    cause: str
    detail: str


def as_last_served(folder: Folder, weights: str, layout: Layout) -> tuple[str, Layout] | None:
    """Return the identity of the last server to start with these weights, and its layout."""
    with folder.reading() as index:
        identities = index.column("SELECT json FROM identities ORDER BY rowid DESC")
    for identity in identities:
        if (facts := json.loads(identity))["weights"] == weights:
            if draft := facts["layout"].get("draft"):
                kind, layers, arrays = draft
                layout = replace(
                    layout, draft=Draft(Kind[kind], layers, [Array(*a) for a in arrays])
                )
            return identity, layout
    return None


def explain(store: Store, tokens: Sequence[int], salt: str | None = None) -> Explanation:
    """In vLLM a draft may read some tokens ahead. The folder does not say how many, so try each."""
    lookaheads = range(_MAX_LOOKAHEAD + 1 if store.layout.draft else 1)
    tries = (_explain(store, tokens, salt, lookahead) for lookahead in lookaheads)
    return max(tries, key=lambda found: (found.restored_tokens, found.cause in _KNOWN))


def _page_hashes(tokens: Sequence[int], salt: str | None, lookahead: int) -> list[bytes]:
    keyed = tokens[: -max(1, lookahead)]  # the last token must be computed, for its logits
    pages = range(len(keyed) // PAGE_TOKENS if lookahead else 0)
    extras = {page: following_tokens(tokens, page, lookahead) for page in pages}
    return extend_page_hashes([], keyed, salt, extras)


def _explain(store: Store, tokens: Sequence[int], salt: str | None, lookahead: int) -> Explanation:
    if not (hashes := _page_hashes(tokens, salt, lookahead)):
        return Explanation(0, "too_short", f"A prompt needs more than {PAGE_TOKENS} tokens.")
    match = Lookup(store).find(chain := store.keys(hashes))
    restored = match.restorable * PAGE_TOKENS
    if match.restorable == len(chain):
        return Explanation(restored, "hit", "Every whole page before its last token is stored.")
    if isinstance(match.miss, Fault):
        return Explanation(0, match.miss, "A tier failed; the warning above says how.")

    with store.disk.folder.reading() as index:

        def has_first_page(identity: str, hashes: list[bytes]) -> bool:
            return index.node(page_keys(hashes[:1], identity, store.settings.secret)[0]) is not None

        evicted = set(index.column("SELECT key FROM evicted"))
        if ends := [n + 1 for n in range(match.restorable, len(chain)) if chain[n] in evicted]:
            detail = f"Its snapshot at token {ends[-1] * PAGE_TOKENS} was evicted."
            return Explanation(restored, "evicted", f"{detail} Raise K3_CACHE_DISK.")
        if match.stored:
            return Explanation(restored, *_why_not_further(match))
        if salt and has_first_page(store.identity, _page_hashes(tokens, None, lookahead)):
            return Explanation(0, "other_salt", "It is stored only with no cache_salt.")
        for identity in index.column("SELECT json FROM identities"):
            if has_first_page(identity, hashes):
                return Explanation(0, *_difference(store.identity, identity))
    detail = f"No stored prompt has its first {PAGE_TOKENS} tokens, under this salt and secret."
    return Explanation(0, Miss.NOT_STORED, detail)


def _why_not_further(match: Match) -> tuple[str, str]:
    end = match.stored * PAGE_TOKENS
    if match.miss == Miss.INCOMPLETE:
        return match.miss, "Its snapshot lacks some layers or heads: a rank has not written them."
    if match.restorable == match.stored:
        return "diverges", f"No stored prompt shares its tokens {end} to {end + PAGE_TOKENS - 1}."
    return Miss.NO_SNAPSHOT, f"Its first {end} tokens have pages, but no KDA snapshot after them."


def _difference(our_identity: str, stored_identity: str) -> tuple[str, str]:
    ours, stored = json.loads(our_identity), json.loads(stored_identity)
    if ours["weights"] != stored["weights"]:
        short = f"{stored['weights'][:16]}, not {ours['weights'][:16]}"
        return "other_weights", f"It is stored for weights {short}."
    mine, its = ({**x["config"], "dtype": x["dtype"], **x["layout"]} for x in (ours, stored))
    names = [name for name in mine | its if mine.get(name) != its.get(name)]
    changes = ", ".join(f"{name}={its.get(name)} (not {mine.get(name)})" for name in names)
    cause = "other_config" if ours["config"] != stored["config"] else "other_dtype"
    return cause, f"It is stored with {changes}. --as-served asks as the last server would."
