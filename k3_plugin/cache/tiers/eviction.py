"""Chooses what to evict when the budget is full, for the disk tier and for the simulator."""

from k3_plugin.cache.faults import CacheError, Fault
from k3_plugin.cache.format.keys import Chain
from k3_plugin.cache.format.regions import Kind, Region
from k3_plugin.cache.tiers.index import Index

SUPERSEDED, NORMAL = 0, 1
# How long pages may wait for their snapshot, which SGLang may send only when its answer ends.
WAIT_SECONDS = 2 * 3600


def touch(index: Index, node: int, now: float) -> None:
    index.db.execute("UPDATE tips SET used = ?, rank = ? WHERE node = ?", (now, NORMAL, node))


class Lru:
    """Evicts the snapshot that was stored or restored longest ago. This is the baseline."""

    def __init__(self, index: Index, budget: int) -> None:
        self.index, self.budget = index, budget

    def admit(
        self,
        chain: Chain,
        depth: int,
        region: Region,
        size: int,
        now: float,
        ends_reply: bool = False,
    ) -> int | None:
        """Make room for a record and list it. Return its id, or None if it is already there."""
        index = self.index
        node = index.ensure_node(chain, depth, now)
        if index.value("SELECT 1 FROM records WHERE node = ? AND piece = ?", node, region.name):
            return None
        # Only the first of a snapshot's records counts: no rank has gone past it yet.
        if region.kind == Kind.STATE and index.mark_snapshot(node, now, ends_reply):
            self._on_snapshot(chain[: depth - 1], node)
        self.shrink_to(self.budget - size, keep=node)
        if index.node(chain[depth - 1]) != node:  # an inner page, whose last snapshot just went
            return self.admit(chain, depth, region, size, now, ends_reply)
        if index.total_bytes + size > self.budget:
            index.release_subtree(node)
            raise CacheError(Fault.TOO_LARGE, "one prefix needs more than K3_CACHE_DISK")
        return index.add_record(node, region, size)

    def shrink_to(self, size: int, keep: int = 0) -> None:
        oldest = "SELECT node FROM tips WHERE node != ? ORDER BY rank, used LIMIT 1"
        while self.index.total_bytes > size and (victim := self.index.value(oldest, keep)):
            self.index.evict(victim)

    def release_abandoned_pages(self, now: float) -> None:
        expired = "SELECT node FROM tips WHERE NOT snapshot AND used < ? LIMIT 1"
        while node := self.index.value(expired, now - WAIT_SECONDS):
            self.index.release(node)

    def _on_snapshot(self, before: Chain, node: int) -> None:
        pass


class ConversationLru(Lru):
    """LRU, except that a chat turn's snapshot is evicted first once the next turn has its own.

    A snapshot is as large as 16,000 tokens of pages, and a conversation rarely goes back. Two kinds
    keep their normal rank, as they are likely to be used again: a snapshot that two different
    prompts have continued, and the first on a chain, which often ends a shared document.

    A reply's snapshot supersedes nothing, as the next prompt may not repeat the reply. That prompt
    supersedes both the reply's snapshot and the last prompt's.
    """

    def _on_snapshot(self, before: Chain, node: int) -> None:
        index, last_turn = self.index, []
        for _, earlier in index.snapshots(before):
            last_turn.append(earlier)
            if len(last_turn) == 2 or not index.ends_reply(earlier):
                break
        # If pages already follow the new snapshot, two prompts part here. Starting at one successor
        # keeps it, like a chain's first, from being demoted by the next.
        if not last_turn or index.has_children(node):
            index.db.execute("UPDATE tips SET successors = 1 WHERE node = ?", (node,))
        elif not index.ends_reply(node):
            index.db.executemany(
                "UPDATE tips SET successors = successors + 1, "
                "rank = CASE successors WHEN 0 THEN ? ELSE ? END WHERE node = ?",
                [(SUPERSEDED, NORMAL, earlier) for earlier in last_turn],
            )
