"""Deletes all that one `cache_salt` stored, and counts what has no known owner.

A key has no known owner if it was stored by a release that noted none, under another secret, or
before the folder's index was rebuilt.
"""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from enum import Enum, auto

from k3_plugin.cache.format import marks
from k3_plugin.cache.format.keys import Key
from k3_plugin.cache.format.regions import Region
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.tiers.folder import Folder
from k3_plugin.cache.tiers.notes import Notes
from k3_plugin.cache.tiers.remote import RemoteTier

_DELETES_A_BATCH = 1000


class _Whose(Enum):
    THE_SALTS = auto()
    ANOTHERS = auto()
    UNKNOWN = auto()


@dataclass
class Tally:
    """Counts of records in one tier."""

    deleted: int = 0
    unattributed: int = 0  # of those that are left


def forget(
    settings: CacheSettings, folder: Folder, metrics: Metrics, salt: str, and_unattributed: bool
) -> tuple[Tally, Tally | None]:
    """Return the tallies of the disk, and of the remote tier if there is one."""
    forgetting = _Forgetting(settings, folder, salt, and_unattributed)
    if settings.remote:
        forgetting.on_disk(decide_unknown=False)  # first, as that stops this machine's uploads
        forgetting.on_remote(metrics)
    forgetting.on_disk(decide_unknown=True)
    return forgetting.disk, forgetting.remote if settings.remote else None


class _Forgetting:
    def __init__(
        self, settings: CacheSettings, folder: Folder, salt: str, and_unattributed: bool
    ) -> None:
        self._settings, self._folder = settings, folder
        self._owner = marks.owner(salt, settings.secret)
        self._any_owner = marks.any_owner(settings.secret)
        self._doomed = {_Whose.THE_SALTS, *([_Whose.UNKNOWN] if and_unattributed else [])}
        # A key has one owner, so each tier may know what the other does not.
        self._known: dict[Key, _Whose] = {}
        self.disk, self.remote = Tally(), Tally()

    def on_disk(self, decide_unknown: bool) -> None:
        """Go through the folder's prompts. Those with no owner may wait for the remote tier."""
        with self._folder.writing() as index:
            owners = Notes(index).owners()
        for first_page, mark in owners:
            whose = self._whose(first_page, [mark] if mark else [])
            if whose == _Whose.UNKNOWN and not decide_unknown:
                continue
            # One transaction a prompt, so that servers get their turn at the folder.
            with (
                self._folder.writing() if whose in self._doomed else self._folder.reading() as index
            ):
                if (node := index.node(first_page)) is None:
                    continue
                keys = index.record_keys_below(node)
                if whose in self._doomed:
                    index.release_subtree(node)
                    self.disk.deleted += len(keys)
                elif whose == _Whose.UNKNOWN:
                    self.disk.unattributed += len(keys)
            if whose != _Whose.UNKNOWN:
                self._known.update(dict.fromkeys(keys, whose))
        self._folder.note_forgetting()

    def on_remote(self, metrics: Metrics) -> None:
        """Go through every key on the server."""
        with self._folder.reading() as index:
            unowned = {first_page for first_page, mark in Notes(index).owners() if not mark}
        records: list[tuple[Key, str]] = []
        its_marks: list[tuple[Key, str]] = []
        with closing(RemoteTier(self._settings, metrics)) as remote:
            for key, names in remote.scan():
                whose = self._whose(key, names)
                if key in unowned and whose != _Whose.UNKNOWN:
                    self._known[key] = whose
                if whose in self._doomed:
                    for name in names:
                        (records if Region.named(name) else its_marks).append((key, name))
                elif whose == _Whose.UNKNOWN:
                    self.remote.unattributed += sum(1 for name in names if Region.named(name))
            # The marks go last, so that a run which was cut short can be repeated.
            for values in (records, its_marks):
                for start in range(0, len(values), _DELETES_A_BATCH):
                    remote.delete_batch(values[start : start + _DELETES_A_BATCH])
        self.remote.deleted = len(records)

    def _whose(self, key: Key, names: Sequence[str]) -> _Whose:
        if self._owner in names:
            return _Whose.THE_SALTS
        if any(name.startswith(self._any_owner) for name in names):
            return _Whose.ANOTHERS
        return self._known.get(key, _Whose.UNKNOWN)
