"""Starts a host on this machine, with a deadline, and never leaves a process of it behind."""

import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

import httpx

from k3_plugin.errors import K3Error

HOSTS = ("vllm", "sglang")
# With these, a server's replies say how many tokens came from a cache.
REPORT_CACHE_HITS = {"vllm": "--enable-prompt-tokens-details", "sglang": "--enable-cache-report"}
# Rounding K3's projections reads 111 GB before the server answers.
START_SECONDS = 3600

_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
# The host is ours alone: it needs no key, and must not touch the user's real cache.
_NOT_INHERITED = ("VLLM_API_KEY", "K3_CACHE_")

Variables = Mapping[str, str | None]  # None unsets one


class Process:
    """A running program, with its output in a log. Use it in a `with` block, or call `stop`.

    It joins the process group of a guard, which kills that group when its input closes. So the
    program and its children end even if this process is killed outright.
    """

    def __init__(self, command: Sequence[object], variables: Variables, **popen: Any) -> None:
        self.name = Path(str(command[0])).name
        self._folder = tempfile.TemporaryDirectory(prefix="k3-")
        self._log = Path(self._folder.name, "log")
        self._guard = subprocess.Popen(
            ["/bin/sh", "-c", "read _; kill -KILL -$$"], stdin=subprocess.PIPE, process_group=0
        )
        with self._log.open("w") as output, ExitStack() as on_failure:
            on_failure.callback(self._guard.communicate)
            self.process = subprocess.Popen(
                [str(word) for word in command],
                env=self._environment(variables),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=self._guard.pid,
                **popen,
            )
            on_failure.pop_all()

    def _environment(self, variables: Variables) -> dict[str, str]:
        # SGLang's ranks would otherwise meet on a port of every interface.
        meeting = {"SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": self._log.with_name("ranks").as_uri()}
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_NOT_INHERITED)}
        merged = {**_LOOPBACK, **meeting, "DO_NOT_TRACK": "1", **inherited, **variables}
        return {name: value for name, value in merged.items() if value is not None}

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def failure(self, problem: str) -> K3Error:
        return K3Error(f"{self.name} {problem}. Its log ends:\n{self.log[-6000:]}")

    def wait(self, seconds: float) -> int:
        """Returns the exit status."""
        try:
            return self.process.wait(seconds)
        except subprocess.TimeoutExpired:
            raise self.failure(f"did not end within {seconds:g} s") from None

    def stop(self) -> None:
        if self._guard.returncode is None:
            self._guard.communicate()
        self.process.wait()
        self._folder.cleanup()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()


class Server(Process):
    """A host's own `serve` command, on a free port of the loopback address."""

    def __init__(
        self, program: Path, model: Path, variables: Variables, flags: Sequence[object] = ()
    ) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        named = ["--model-path", model] if program.name == "sglang" else [model]
        address = ["--host", "127.0.0.1", "--port", port]
        super().__init__([program, "serve", *named, *flags, *address], variables)

    def wait_until_ready(self, seconds: float = START_SECONDS) -> Self:
        deadline = time.monotonic() + seconds
        with httpx.Client(trust_env=False, timeout=min(seconds, 60)) as http:
            while self.process.poll() is None:
                with suppress(httpx.TransportError):
                    # A server with a key answers 401. SGLang's /health would run the model.
                    if not http.get(f"{self.url}/v1/models").is_server_error:
                        return self
                if time.monotonic() > deadline:
                    raise self.failure(f"did not start within {seconds:g} s")
                time.sleep(0.1)
        raise self.failure("did not start")


def find_host(name: str) -> Path:
    """Finds a host's program. `name` is `vllm` or `sglang`, or the path of one of them."""
    if Path(name).name not in HOSTS:
        raise K3Error(f"{name} is not a host. Name {' or '.join(HOSTS)}, or give the path of one.")
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (program := shutil.which(name, path=folders)):
        raise K3Error(f"The program {name} was not found. Install it, or give its path.")
    return Path(program).absolute()


def free_port() -> int:
    """Picks a port below the range that the system hands out, so it stays free during a start."""
    for _ in range(100):
        port = 10_000 + secrets.randbelow(20_000)
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise K3Error("No port from 10000 to 29999 could be opened on 127.0.0.1.")
