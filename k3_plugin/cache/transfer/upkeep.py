"""What a rank does between requests: it finishes uploads, and obeys `k3 cache forget`."""

import threading

from k3_plugin.cache.faults import TierLabel
from k3_plugin.cache.transfer.store import Store
from k3_plugin.cache.transfer.upload import Uploader

_SECONDS = 1.0


def start_upkeep(store: Store, uploader: Uploader | None) -> None:
    """Run a thread until the store is closed."""
    if uploader:
        uploader.catch_up_if_due()
    arguments = store, uploader, store.disk.folder.last_forgetting()
    threading.Thread(target=_keep_up, args=arguments, name="k3-cache-upkeep", daemon=True).start()


def _keep_up(store: Store, uploader: Uploader | None, forgetting: int) -> None:
    while not store.closed.wait(_SECONDS):
        with store.metrics.catching(TierLabel.REMOTE):
            if uploader:
                uploader.catch_up_if_due()
        if (latest := store.disk.folder.last_forgetting()) != forgetting:
            forgetting = latest
            store.ram.clear()  # it knows no owners, and the lower tiers have all that it had
