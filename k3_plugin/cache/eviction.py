"""Which tip goes when the budget is full. The disk tier and the simulator run this same code."""

from k3_plugin.cache.index import Index
from k3_plugin.cache.keys import Chain
from k3_plugin.cache.metrics import CacheFault
from k3_plugin.cache.pieces import Kind, Piece

SUPERSEDED, NORMAL = 0, 1
# How long pages may wait for their snapshot, which SGLang may send only when its answer ends.
WAIT_SECONDS = 2 * 3600


def touch(index: Index, node: int, now: float) -> None:
    index.db.execute("UPDATE tips SET used = ?, rank = ? WHERE node = ?", (now, NORMAL, node))


class Lru:
    """The baseline: the snapshot that was stored or restored longest ago goes first."""

    def __init__(self, index: Index, budget: int) -> None:
        self.index, self.budget = index, budget

    def admit(self, chain: Chain, depth: int, piece: Piece, size: int, now: float) -> int | None:
        """Make room for a record and list it. Returns its id, or None if it is already there."""
        index = self.index
        node = index.reach(chain, depth, now)
        if index.value("SELECT 1 FROM records WHERE node = ? AND piece = ?", node, piece.name):
            return None
        if piece.kind == Kind.STATE:
            index.mark_snapshot(node, now)
            # The first rank writes its state only once its pages are there. The others cannot tell.
            if piece.layers.start == piece.heads.start == 0:
                self._on_snapshot(chain[: depth - 1], node)
        self.shrink_to(self.budget - size, keep=node)
        if index.node(chain[depth - 1]) != node:  # an inner page, whose last snapshot just went
            return self.admit(chain, depth, piece, size, now)
        if index.total_bytes + size > self.budget:
            index.release_subtree(node)
            raise CacheFault("too_large", "one prefix needs more than K3_CACHE_DISK")
        return index.add_record(node, piece, size)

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


class Policy(Lru):
    """LRU, but a turn's snapshot goes first once the next turn has its own.

    A snapshot weighs as much as 16,000 tokens of pages, and a conversation rarely goes back. One
    from which two different prompts have gone on is a branch point, and is never demoted. Nor is
    the first on a chain: it often ends a document that later prompts ask about afresh.
    """

    def _on_snapshot(self, before: Chain, node: int) -> None:
        db, earlier = self.index.db, next(self.index.snapshots(before), None)
        # A snapshot with pages after it was taken where a prompt left them.
        if not earlier or self.index.children(node, 1):
            db.execute("UPDATE tips SET successors = 1 WHERE node = ?", (node,))
        else:
            db.execute(
                "UPDATE tips SET successors = successors + 1, "
                "rank = CASE successors WHEN 0 THEN ? ELSE ? END WHERE node = ?",
                (SUPERSEDED, NORMAL, earlier[1]),
            )
