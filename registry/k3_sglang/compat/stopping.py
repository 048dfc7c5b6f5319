"""Lets the tiered cache finish its writes when SGLang stops. Used only when the cache is on."""

import atexit
import time
from collections.abc import Callable
from typing import Any

from k3_plugin.cache.api import STOP_SECONDS
from k3_plugin.hosts.reach import patches, uses

_TOKENIZER = "sglang.srt.managers.tokenizer_manager:TokenizerManager"


@patches("sglang.srt.mem_cache.unified_radix_cache:UnifiedRadixCache.release_host_resources")
def write_before_stopping(release: Any, close: Callable[[Any, float], None]) -> Any:
    """Hands the backend all that HiCache has queued, which SGLang would drop.

    Then it calls `close(backend, seconds left)`.
    """

    def write_and_release(tree: Any) -> None:
        if tree.enable_storage:
            deadline, controller = time.monotonic() + STOP_SECONDS, tree.cache_controller
            tree.writing_check(write_back=True)  # from the device to the host pools
            while controller.ack_backup_queue.qsize() < len(tree.ongoing_backup):
                if time.monotonic() > deadline:
                    break
                time.sleep(0.01)
            close(controller.storage_backend, max(0, deadline - time.monotonic()))
        release(tree)

    return write_and_release


def stop_engines_gently() -> None:
    """Stops an `Engine`'s schedulers as a server does on SIGTERM. SGLang would only kill them."""
    _ask_before_shutdown()
    _ask_at_exit()


@patches("sglang.srt.entrypoints.engine:Engine.shutdown")
def _ask_before_shutdown(shut_down: Any) -> Any:
    def ask_first(engine: Any) -> None:
        try:
            _ask_schedulers_to_stop(engine.tokenizer_manager)
        finally:
            shut_down(engine)

    return ask_first


@patches(f"{_TOKENIZER}.__init__")
def _ask_at_exit(initialise: Any) -> Any:
    """The engine registered its unpatched `shutdown` before this, so that runs after ours."""

    def initialise_and_register(manager: Any, *args: Any, **kwargs: Any) -> None:
        initialise(manager, *args, **kwargs)
        atexit.register(_ask_schedulers_to_stop, manager)

    return initialise_and_register


@uses(f"{_TOKENIZER}._subprocess_watchdog", f"{_TOKENIZER}._dispatch_to_scheduler")
def _ask_schedulers_to_stop(manager: Any) -> None:
    from sglang.srt.managers import tokenizer_manager as host

    # Only the manager that started the schedulers has a watchdog, and it need ask only once.
    if watchdog := getattr(manager, "_subprocess_watchdog", None):
        watchdog.stop()
        manager._subprocess_watchdog = None
        if host.collect_scheduler_processes():
            manager._dispatch_to_scheduler(host.ShutdownReq())
            host.wait_for_schedulers_to_exit()
