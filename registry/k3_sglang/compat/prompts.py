"""Tells the storage backend what SGLang does not: a prompt's salt, and what a request skipped."""

import threading
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

from k3_plugin.hosts.reach import patches

_HASHES = "sglang.srt.mem_cache.utils"
_REMEMBERED = 1 << 16


class Recent:
    """Remembers a value for each of the latest keys. Any thread may use it."""

    def __init__(self) -> None:
        self._values: OrderedDict[Any, Any] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: Any) -> Any:
        return self._values.get(key)

    def put(self, key: Any, value: Any) -> None:
        with self._lock:
            self._values[key] = value
            self._values.move_to_end(key)
            if len(self._values) > _REMEMBERED:
                self._values.popitem(last=False)


salts = Recent()  # by the hash of a prompt's first page
_salts_by_seed = Recent()


def remember_salts() -> None:
    """A salt seeds a prompt's hashes, so this follows it from the seed to the first page."""
    _remember_seeds()
    _remember_first_pages()


@patches(f"{_HASHES}:storage_namespace_seed")
def _remember_seeds(seed_for: Any) -> Any:
    def remember(extra_key: str | None, cache_salt: str | None) -> str | None:
        _salts_by_seed.put(seed := seed_for(extra_key, cache_salt), cache_salt or "")
        return seed

    return remember


@patches(f"{_HASHES}:get_hash_str")
def _remember_first_pages(hash_pages: Any) -> Any:
    def remember(token_ids: Any, prior_hash: str | None = None, page_size: Any = None) -> Any:
        hashes = hash_pages(token_ids, prior_hash, page_size)
        if page_size and hashes and (salt := _salts_by_seed.get(prior_hash)) is not None:
            salts.put(hashes[0], salt)
        return hashes

    return remember


@patches("sglang.srt.managers.schedule_batch:ScheduleBatch.prepare_for_extend")
def on_first_step(prepare: Any, count: Callable[[Any, Any], None]) -> Any:
    """Calls `count(backend, request)` once for each request, when its cached tokens are known."""

    def prepare_and_count(batch: Any) -> Any:
        new = [req for req in batch.reqs if not (req.already_computed or req.retracted_stain)]
        prepared = prepare(batch)
        if getattr(batch.tree_cache, "enable_storage", False):
            for request in new:
                count(batch.tree_cache.cache_controller.storage_backend, request)
        return prepared

    return prepare_and_count
