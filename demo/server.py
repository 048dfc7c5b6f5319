"""Starts a host's own server on this machine, for as long as a `with` block lasts."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

_ARGUMENTS = {
    "vllm": "{model} --enable-prompt-tokens-details",
    "sglang": "--model-path {model} --enable-cache-report",
}
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


@contextmanager
def serve(host: str, model: Path, cache: Path, log: Path) -> Iterator[str]:
    """Yields the URL of its OpenAI API."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [word.format(model=model) for word in _ARGUMENTS[host].split()]
    command = [str(Path(sys.executable).with_name(host)), "serve", *arguments]
    settings = {
        "K3_CACHE_DIR": str(cache),
        "DO_NOT_TRACK": "1",
        # SGLang's ranks would otherwise meet on a port of every interface.
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": log.with_name(f"rendezvous-{port}").as_uri(),
    }
    with log.open("w") as output:
        server = subprocess.Popen(
            [*command, "--host", "127.0.0.1", "--port", str(port)],
            env=_LOOPBACK | dict(os.environ) | settings,
            stdout=output,
            stderr=output,
            process_group=0,
        )
    try:
        while not _is_up(f"http://127.0.0.1:{port}/health"):
            if server.poll() is not None:
                raise SystemExit(f"{host} did not start:\n{log.read_text()[-4000:]}")
            time.sleep(0.3)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        # No warning and no clean-up, as in a crash.
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def _is_up(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False, timeout=60).is_success
    except httpx.TransportError:
        return False
