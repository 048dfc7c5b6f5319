"""One process's handle on the tiers."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from k3_plugin.cache.background import Background
from k3_plugin.cache.keys import Identity, Key
from k3_plugin.cache.metrics import CacheFault, Metrics
from k3_plugin.cache.pieces import Coverage, Piece
from k3_plugin.cache.record import HEADER_BYTES, Record, Sealer
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.tiers import Tier
from k3_plugin.cache.tiers.disk import DiskTier
from k3_plugin.cache.tiers.folder import Folder
from k3_plugin.cache.tiers.ram import RamTier
from k3_plugin.cache.tiers.remote import RemoteTier
from k3_plugin.system.machine import available_bytes

_DEFAULT_SHARE_OF_RAM = 1 / 16


class Store:
    """Opening one never fails for the state of a disk or a server: that is a counted fault."""

    def __init__(
        self,
        settings: CacheSettings,
        identity: Identity,
        metrics: Metrics,
        ranks_here: int = 1,
        look_only: bool = False,
    ) -> None:
        self.settings, self.identity, self.metrics = settings, identity, metrics
        self.layout = identity.layout
        self.sealer = Sealer(settings.secret)
        ram = settings.ram_bytes
        self.ram = RamTier(
            int(available_bytes() * _DEFAULT_SHARE_OF_RAM if ram is None else ram) // ranks_here
        )
        self.disk = DiskTier(
            Folder(settings.folder, metrics, settings.timeout), settings.disk_bytes
        )
        self.remote = (
            RemoteTier(settings.remote, settings.timeout, metrics) if settings.remote else None
        )
        self.disk_work, self.remote_work = (
            Background("disk", metrics),
            Background("remote", metrics),
        )
        self._look_only = look_only
        self._open_disk()
        self.disk_work.wait(settings.timeout)

    def __str__(self) -> str:
        remote = f" and {self.remote.address}" if self.remote else ""
        return f"{self.settings.folder}{remote}, for weights {self.identity.weights[:16]}"

    def keys(self, page_hashes: Sequence[bytes]) -> list[Key]:
        return self.identity.keys(page_hashes, self.settings.secret)

    def fetch(
        self, key: Key, wanted: Piece, tiers: Sequence[Tier]
    ) -> Iterator[tuple[Tier, Piece, Record]]:
        """Verified records that together cover `wanted`. Raises if there are not enough."""
        coverage, failure = Coverage(wanted), None
        for tier in tiers:
            try:
                for piece in tier.pieces([key])[0]:
                    if coverage.needs(piece):
                        yield tier, piece, self._read(tier, key, piece)
                        coverage.add(piece)
            except CacheFault as fault:
                self.report(tier, failure := fault)
            if coverage.complete:
                return
        if failure is None:
            self.metrics.fault("disk", failure := CacheFault("gone", "a record is in no tier"))
            self.discard(self.disk, key, wanted)  # what depends on it is of no use
        raise failure

    def discard(self, tier: Tier, key: Key, piece: Piece) -> None:
        work = self.remote_work if tier is self.remote else self.disk_work
        work.submit(partial(tier.discard, key, piece))

    def report(self, tier: Tier, fault: CacheFault) -> None:
        self.metrics.fault(tier.name, fault)
        if tier is self.disk and fault.needs_rebuild:
            self._open_disk()

    def flush(self) -> bool:
        """Wait for the writes so far, for as long as they make progress."""
        return all(work.wait(self.settings.timeout) for work in (self.disk_work, self.remote_work))

    def close(self) -> None:
        self.flush()
        self.disk.folder.close()
        if self.remote:
            self.remote.close()

    def _open_disk(self) -> None:
        if not self._look_only:
            self.disk_work.submit(partial(self.disk.open, self.identity.to_json()))

    def _read(self, tier: Tier, key: Key, piece: Piece) -> Record:
        start = time.perf_counter()
        try:
            if piece.overlap(self.layout.whole(piece.kind)) != piece:
                raise CacheFault("corrupt", f"the model has no {piece.name}")
            record = tier.read(key, piece, HEADER_BYTES + self.layout.payload_bytes(piece))
            if tier is not self.ram:
                self.sealer.check(record, key, piece)
        except CacheFault as fault:
            if fault.cause in ("gone", "corrupt", "unauthenticated", "io_error"):
                self.discard(tier, key, piece)
            raise
        self.metrics.moved(tier.name, "read", len(record), time.perf_counter() - start)
        if tier is not self.ram:
            self.ram.write(key, piece, record)
        return record
