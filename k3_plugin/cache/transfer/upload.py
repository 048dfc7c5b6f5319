"""Copies snapshots and their pages from this machine to the remote tier.

It reads from the disk tier, so a slow server costs no memory and delays no disk write. Each upload
is noted in the folder's index until it is done, so a later start can finish it.
"""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial

from k3_plugin.cache.faults import CacheError, Fault, TierLabel
from k3_plugin.cache.format import marks
from k3_plugin.cache.format.arrays import MAX_PAYLOAD_BYTES
from k3_plugin.cache.format.keys import Chain, Key
from k3_plugin.cache.format.regions import Kind, Region, covers, regions_named
from k3_plugin.cache.tiers.notes import Notes
from k3_plugin.cache.tiers.remote import RemoteTier
from k3_plugin.cache.transfer.share import Share
from k3_plugin.cache.transfer.store import Store

_KEYS_A_BATCH = 64
_MAX_REMEMBERED = 200_000
_PAUSE_SECONDS = 60  # before another try, unless the cause was a server that did not answer
_EMPTY = memoryview(b"")


class Uploader:
    def __init__(self, store: Store, remote: RemoteTier, share: Share) -> None:
        self._store, self._remote, self._share = store, remote, share
        # Like a key, this covers the model and the secret, which an upload needs to read records.
        (self._destination,) = store.keys([remote.address.encode()])
        self._uploaded_pages: set[Key] = set()
        self._losses_seen = 0
        self._catch_up_at = 0.0

    def upload(self, chain: Chain) -> None:
        """Note and queue the upload of this rank's share of a prefix, which the disk must have."""
        with self._store.disk.folder.writing() as index:
            noted = Notes(index).add_upload(chain[-1], self._destination, self._share.name)
        if noted and not self._store.remote_queue.submit(partial(self._upload, chain, noted)):
            self._catch_up_at = 0

    def catch_up_if_due(self) -> None:
        """Queue the uploads that an earlier server left, or that have failed."""
        if time.monotonic() >= self._catch_up_at and not self._remote.is_down:
            self._catch_up_at = math.inf
            if not self._store.remote_queue.submit(self._catch_up):
                self._catch_up_at = time.monotonic() + _PAUSE_SECONDS

    def _upload(self, chain: Chain, noted: int) -> None:
        ours = {
            i: regions for i in range(len(chain)) if (regions := self._share.page_for_remote(i))
        }
        with self._finishing([noted]):
            self._send(chain, ours, self._share.snapshot, self._uploaded_pages)

    def _catch_up(self) -> None:
        """Upload all that the disk has of each prefix, whichever ranks noted it."""
        disk = self._store.disk
        if not self._unfinished():
            return
        with disk.folder.sole_turn("uploading") as is_our_turn:
            if not is_our_turn:
                self._catch_up_at = 0
                return
            uploaded: set[Key] = set()
            for key, noted in self._unfinished().items():
                with self._finishing(noted):
                    with disk.folder.reading() as index:
                        # The snapshot before the pages: each of its parts follows its rank's pages.
                        snapshot = [at for at in index.records(key) if at.kind == Kind.STATE]
                        chain = index.chain_to(key)
                    held = enumerate(disk.regions(chain))
                    pages = {i: [at for at in its if at.kind == Kind.PAGE] for i, its in held}
                    if self._store.closed.is_set():
                        raise _Stopped
                    if chain:
                        self._send(chain, pages, snapshot, uploaded)

    def _unfinished(self) -> dict[Key, list[int]]:
        with suppress(CacheError), self._store.disk.folder.reading() as index:
            return Notes(index).uploads(self._destination)
        return {}  # a damaged index is rebuilt without its notes

    @contextmanager
    def _finishing(self, noted: list[int]) -> Iterator[None]:
        """Strike off the notes after the block, or keep them for another try if it raises."""
        try:
            yield
        except _Stopped:
            return
        except CacheError as error:
            pause = 0 if error.fault == Fault.REMOTE_DOWN else _PAUSE_SECONDS
            self._catch_up_at = time.monotonic() + pause
            if error.fault in (Fault.REMOTE_DOWN, Fault.REMOTE_REFUSED):
                raise
            return  # the store has counted it
        with (
            self._store.metrics.catching(TierLabel.DISK),
            self._store.disk.folder.writing() as index,
        ):
            Notes(index).finish_uploads(noted)

    def _send(
        self,
        chain: Chain,
        pages: Mapping[int, list[Region]],
        snapshot: list[Region],
        uploaded: set[Key],
    ) -> None:
        """Upload some pages, a hint and part of a snapshot, in that order."""
        with self._store.disk.folder.reading() as index:
            if index.node(chain[-1]) is None or not covers(index.records(chain[-1]), *snapshot):
                return  # it was evicted or forgotten as it waited, though RAM may still have it
            owner = Notes(index).owner(chain[0])

        remote = self._remote
        known = [index for index in pages if chain[index] in uploaded]
        # The server evicts as it likes. A look at the two ends notices most of that.
        ends = known[:1] + known[-1:]
        listed = zip(ends, remote.regions([chain[index] for index in ends]), strict=True)
        lost = not all(covers(held, *pages[index]) for index, held in listed)
        if lost or self._losses_seen != remote.suspected_losses or len(uploaded) > _MAX_REMEMBERED:
            self._uploaded_pages.clear()
            uploaded.clear()
            self._losses_seen = remote.suspected_losses

        unknown = [(i, parts) for i, parts in pages.items() if parts and chain[i] not in uploaded]
        for start in range(0, len(unknown), _KEYS_A_BATCH):
            self._send_missing(chain, batch := unknown[start : start + _KEYS_A_BATCH], owner)
            uploaded.update(chain[index] for index, _ in batch)
        if any(at.layers.start == at.heads.start == 0 for at in snapshot):  # so only one rank
            anchor = chain[marks.anchor_of(len(chain))]
            names = filter(None, [owner, marks.hint(len(chain))])
            remote.write_batch([(anchor, name, _EMPTY) for name in names])
        if snapshot:
            self._send_missing(chain, [(len(chain) - 1, snapshot)], owner)

    def _send_missing(
        self, chain: Chain, wanted: Sequence[tuple[int, list[Region]]], owner: str | None
    ) -> None:
        store, remote = self._store, self._remote
        batch: list[tuple[Key, str, memoryview]] = []

        def send() -> None:
            if store.closed.is_set():
                raise _Stopped
            remote.write_batch(batch)
            store.remote_queue.note_progress()
            batch.clear()

        listed = remote.names([chain[index] for index, _ in wanted])
        for (index, parts), names in zip(wanted, listed, strict=True):
            key, held = chain[index], regions_named(names)
            if owner and owner not in names:
                batch.append((key, owner, _EMPTY))
            # An anchor that has records but no such mark is from a release that left no hints.
            if index % marks.SPAN_PAGES == 0 and not held:
                batch.append((key, marks.HINTED, _EMPTY))
            for part in (part for part in parts if not covers(held, part)):
                for _, region, record in store.fetch(key, part, [store.ram, store.disk]):
                    if sum(len(value) for *_, value in batch) + len(record) > MAX_PAYLOAD_BYTES:
                        send()
                    batch.append((key, region.name, record.data))
        send()


class _Stopped(Exception):
    """The cache was closed during an upload."""
