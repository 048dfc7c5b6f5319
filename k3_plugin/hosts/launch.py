"""Starts a host's own server on this machine, for as long as a `with` block lasts."""

import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import httpx

from k3_plugin.errors import K3Error

# Each makes its server say how many tokens came from a cache.
_ARGUMENTS = {
    "vllm": "{model} --enable-prompt-tokens-details",
    "sglang": "--model-path {model} --enable-cache-report",
}
HOSTS = tuple(_ARGUMENTS)
_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}

# The server is ours alone: it needs no key, and must not touch the user's real cache.
_CLEARED = {"VLLM_API_KEY": ""} | {
    f"K3_CACHE_{name}": "" for name in ("DIR", "RAM", "DISK", "REMOTE", "SECRET")
}


class Launched(NamedTuple):
    host: str
    url: str
    pid: int
    log: Path

    def failure(self, problem: str) -> K3Error:
        ending = self.log.read_text(errors="replace")[-4000:]
        return K3Error(f"{self.host} {problem}. Its log ends:\n{ending}")


def find_host(name: str) -> Path:
    """`name` is `vllm` or `sglang`, or the path of one of those programs."""
    if Path(name).name not in HOSTS:
        raise K3Error(f"{name} is not a host. Name {' or '.join(HOSTS)}, or give the path of one.")
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (program := shutil.which(name, path=folders)):
        raise K3Error(f"The program {name} was not found. Install it, or give its path.")
    return Path(program).absolute()


@contextmanager
def launch(
    program: Path, model: Path, variables: Mapping[str, str], flags: Sequence[str] = ()
) -> Iterator[Launched]:
    port = free_port()
    arguments = [word.format(model=model) for word in _ARGUMENTS[program.name].split()]
    command = [
        str(program),
        "serve",
        *arguments,
        *flags,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as log:
        # SGLang's ranks would otherwise meet on a port of every interface.
        rendezvous = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": Path(folder, "ranks").as_uri()}
        defaults = {**_LOOPBACK, **rendezvous, "DO_NOT_TRACK": "1"}
        environment = {**defaults, **os.environ, **_CLEARED, **variables}
        process = subprocess.Popen(
            command, env=environment, stdout=log, stderr=log, process_group=0
        )
        server = Launched(program.name, f"http://127.0.0.1:{port}", process.pid, Path(log.name))
        try:
            while not _answers(f"{server.url}/v1/models"):
                if process.poll() is not None:
                    raise server.failure("did not start")
                time.sleep(0.2)
            yield server
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def free_port() -> int:
    """Below those that the system hands out, one of which could be taken while a host starts."""
    for _ in range(100):
        port = 10_000 + secrets.randbelow(20_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise K3Error("No port from 10000 to 29999 could be opened on 127.0.0.1.")


def _answers(url: str) -> bool:
    try:
        return httpx.get(url, trust_env=False, timeout=60).is_success
    except httpx.TransportError:
        return False
