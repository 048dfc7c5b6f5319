"""Keeps rounded weights in a folder, one file a layer, for every rank and server to map.

A file is named after a hash of the weights that it was rounded from, and gets that name only when
it is whole. So a stopped run loses one layer at most, and a mapped file never changes.
"""

import errno
import fcntl
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3
from tqdm import tqdm

from k3_kernels.linear.rounded import GROUP_SIZE, Rounded, cut
from k3_plugin.checkpoint.rounded import Rounder, Shelf, file
from k3_plugin.checkpoint.rounded.file import DamagedFileError, Original
from k3_plugin.errors import K3Error
from k3_plugin.system.private_files import make_private_folder, write_private_file

_ELSEWHERE = "Point K3_ROUNDED_DIR at another folder, or set it to off to round into memory."


class _Layer(NamedTuple):
    stem: str  # starts the name of its file
    originals: dict[str, Original]
    memo: Path  # holds its key, for as long as the checkpoint's files do not change

    @property
    def nbytes(self) -> int:
        return sum(a.nbytes for o in self.originals.values() for a in o.arrays().values())


@dataclass(frozen=True)
class MappedWeights:
    """Gives one rank's slice of a rounded weight, when called with its name."""

    rounder: Rounder
    wholes: dict[str, Rounded]

    def __call__(self, name: str) -> Rounded | None:
        if name not in self.wholes:
            return None
        part = self.rounder.slices[name]
        rows, columns = part.extent
        ends_a_group = columns.stop % GROUP_SIZE == 0 or columns.stop == part.shape[1]
        if columns.start % GROUP_SIZE or not ends_a_group:
            return self.rounder(name)  # the file's groups cannot be cut; K3's widths never ask it
        return cut(self.wholes[name], rows, columns)


@dataclass
class RoundedFiles:
    """The files that hold one rank's layers."""

    rounder: Rounder
    shelf: Shelf
    stamps: str  # of the checkpoint's files
    shows_progress: bool = True
    _has_room: bool = False
    _keys: dict[str, str] = field(default_factory=dict)  # by stem

    def open(self) -> MappedWeights:
        """Writes the files that are missing, and checks and maps them all."""
        try:
            make_private_folder(self._folder / "seen")
        except OSError as error:
            if not self._folder.is_dir():
                raise self._failure(error) from None
        try:
            # Ranks pass over a layer that another is rounding, and wait for it only afterwards.
            missing = [layer for layer in self._layers if not self._known(layer)]
            for layer in self._progress(missing, "Rounding"):
                with suppress(BlockingIOError):
                    self._prepare(layer, wait=False)
            wholes: dict[str, Rounded] = {}
            for layer in self._progress(self._layers, "Checking"):
                wholes |= self._read(layer)
            return MappedWeights(self.rounder, wholes)
        except OSError as error:
            raise self._failure(error) from None

    @property
    def _folder(self) -> Path:
        return self.shelf.folder / f"v{file.FORMAT}"

    @cached_property
    def _layers(self) -> list[_Layer]:
        originals: dict[str, dict[str, Original]] = defaultdict(dict)
        for name, part in self.rounder.slices.items():
            if width := self.rounder.width(name):
                number = re.match(r"layers\.(\d+)", name)
                stem = f"{self.rounder.projections}-{f'layer{number[1]}' if number else 'head'}"
                read = partial(self.rounder.whole, name)
                originals[stem][name] = Original(read, part.shape, width)

        def memo(weights: dict[str, Original]) -> Path:
            widths = sorted((name, original.width) for name, original in weights.items())
            name = blake3(ascii((self.stamps, widths)).encode()).hexdigest(16)
            return self._folder / "seen" / name

        return [_Layer(stem, weights, memo(weights)) for stem, weights in originals.items()]

    def _progress(self, layers: list[_Layer], verb: str) -> Iterator[_Layer]:
        label = f"{verb} {self.rounder.projections} weights in {self.shelf.folder}"
        total, hidden = sum(layer.nbytes for layer in layers), not (self.shows_progress and layers)
        with tqdm(desc=label, total=total, unit="B", unit_scale=True, disable=hidden) as bar:
            for layer in layers:
                yield layer
                bar.update(layer.nbytes)

    def _path(self, layer: _Layer, key: str) -> Path:
        return self._folder / f"{layer.stem}-{key}.safetensors"

    def _known(self, layer: _Layer) -> str | None:
        """Returns a layer's key, if that is remembered and its file is there."""
        with suppress(OSError, ValueError):
            key = layer.memo.read_text()
            if re.fullmatch("[0-9a-f]{32}", key) and self._path(layer, key).exists():
                return key
        return None

    def _prepare(self, layer: _Layer, wait: bool = True) -> str:
        """Makes sure that a layer's file exists, and returns its key."""
        if key := self._known(layer):
            return key
        if not os.access(self._folder, os.W_OK):  # it may still hold the files, as in an image
            if not self._path(layer, key := self._key(layer)).exists():
                raise OSError(errno.EACCES, f"it is read-only, and has no file for {layer.stem}")
            return key
        with _locked(layer.memo, wait):
            if key := self._known(layer):
                return key
            if not self._path(layer, key := self._key(layer)).exists():
                self._write(layer, key)
            with suppress(OSError):  # it only saves time, and a full disk may hold every layer
                write_private_file(layer.memo, key.encode())
            return key

    def _key(self, layer: _Layer) -> str:
        if layer.stem not in self._keys:
            self._keys[layer.stem] = file.key_of(layer.originals)
        return self._keys[layer.stem]

    def _read(self, layer: _Layer) -> dict[str, Rounded]:
        key = self._prepare(layer)
        path = self._path(layer, key)
        rows = {name: self.rounder.slices[name].extent[0] for name in layer.originals}
        try:
            return file.read(path, key, layer.originals, rows)
        except DamagedFileError as damage:
            if not os.access(self._folder, os.W_OK):
                raise K3Error(f"{damage}, and its folder is read-only. {_ELSEWHERE}") from None
        with _locked(layer.memo):
            try:  # another rank may have mended it by now
                return file.read(path, key, layer.originals, rows)
            except DamagedFileError as damage:
                self.shelf.logger.warning("%s, so it is rounded again.", damage)
            path.unlink(missing_ok=True)  # its room may be all that the disk has
            self._write(layer, key)
        try:
            return file.read(path, key, layer.originals, rows)
        except DamagedFileError as damage:
            raise K3Error(
                f"{damage}, though just written. Suspect the disk. {_ELSEWHERE}"
            ) from None

    def _write(self, layer: _Layer, key: str) -> None:
        # Whoever holds the memo's lock owns this name, and overwrites what a killed run left.
        unfinished = layer.memo.with_suffix(".partial")
        try:
            unfinished.unlink(missing_ok=True)
            self._check_room()
            file.write(unfinished, key, layer.originals, self.rounder.kernels)
            unfinished.replace(self._path(layer, key))
        finally:
            unfinished.unlink(missing_ok=True)

    def _check_room(self) -> None:
        """Fails before the first write, and not after minutes of filling the disk."""
        if self._has_room:
            return
        # The exact count may hash every layer, so an upper bound comes first.
        free = shutil.disk_usage(self._folder).free
        if sum(layer.nbytes for layer in self._layers) > free and self._missing_bytes() > free:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        self._has_room = True

    def _missing_bytes(self) -> int:
        """Counts the layers that have no file, and that no other rank is writing."""
        return sum(
            layer.nbytes
            for layer in self._layers
            if not layer.memo.with_suffix(".partial").exists() and not self._has_file(layer)
        )

    def _has_file(self, layer: _Layer) -> bool:
        """Hashes the layer only if some file could be its own, as after a change to another."""
        if self._known(layer):
            return True
        could = any(self._folder.glob(f"{layer.stem}-*"))
        return could and self._path(layer, self._key(layer)).exists()

    def _failure(self, error: OSError) -> K3Error:
        what = f"The {self.rounder.projections} weights cannot be kept in {self.shelf.folder}"
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._folder.is_dir():
            return K3Error(f"{what}: {error.strerror}. {_ELSEWHERE}")
        needed, free = self._missing_bytes(), shutil.disk_usage(self._folder).free
        return K3Error(
            f"{what}: {error.strerror}. They need {needed / 1e6:,.1f} MB more, and "
            f"{free / 1e6:,.1f} MB is free. Finished layers are kept, so free some space and "
            f"start again. Or: {_ELSEWHERE}"
        )


@contextmanager
def _locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Holds a lock that ends with the process. Raises BlockingIOError rather than `wait`."""
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)
