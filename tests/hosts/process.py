"""A child process in a host's environment, with its output kept for assertions."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar

import psutil
import pytest

from tests.reference_data import ROOT

QUIET_LOOPBACK = {
    "DO_NOT_TRACK": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}


def host_python(host):
    """`K3_TEST_<HOST>_PYTHON`, else the Makefile's environment, else this interpreter."""
    if named := os.environ.get(f"K3_TEST_{host.upper()}_PYTHON"):
        return Path(named)
    if (made := ROOT / ".venvs" / host / "bin" / "python").exists():
        return made
    if find_spec(host):
        return Path(sys.executable)
    pytest.skip(f"{host} is not installed; `make {host}` installs it")


def environment(**extra):
    dropped = ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE", "K3_PLUGIN", "K3_KERNELS")
    inherited = {name: value for name, value in os.environ.items() if name not in dropped}
    return inherited | QUIET_LOOPBACK | {"PYTHONPATH": str(ROOT)} | extra


def run(host, *arguments, env=None, timeout=600):
    """Run the host's Python to its end. Returns the exit status and all output."""
    with Child([host_python(host), *arguments], env) as child:
        return child.process.wait(timeout), child.log


class Child:
    running: ClassVar = set()

    def __init__(self, command, env=None, **popen):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        with self._log.open("w") as output:
            self.process = subprocess.Popen(
                [str(word) for word in command],
                cwd=self._folder.name,
                env=environment(**env or {}),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                process_group=0,
                **popen,
            )
        self.running.add(self)

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    @property
    def excerpt(self):
        """Around the first error, which is the cause of the later ones; or else the end."""
        log = self.log
        first = re.search(r" ERROR .*Traceback|^Traceback", log, re.MULTILINE)
        return log[max(0, first.start() - 500) :][:9000] if first else log[-6000:]

    def __enter__(self):
        return self

    def __exit__(self, kind, error, trace):
        if isinstance(error, Exception):
            print(self.excerpt)
        self.stop()

    def stop(self):
        self.running.discard(self)
        descendants = []
        with contextlib.suppress(psutil.NoSuchProcess):
            descendants = psutil.Process(self.process.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        for descendant in descendants:
            with contextlib.suppress(psutil.NoSuchProcess):
                descendant.kill()
        self.process.wait()
        self._folder.cleanup()
