"""Child processes for tests, on the plugin's own launcher. Most are forks of an imported host."""

import atexit
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import ClassVar
from uuid import uuid4

import psutil
import pytest

from k3_plugin.hosts.launch import Process
from tests.reference_data import ROOT

_NOT_INHERITED = ("TRITON_INTERPRET", "PYTHONDONTWRITEBYTECODE", "K3_PLUGIN", "K3_KERNELS")
_NOT_INHERITED += ("EXA_API_KEY",)  # with it, a request could make SGLang search the web
# pytest's workers share this folder, and the fork servers in it. They all exit together.
_RUN = Path(tempfile.gettempdir(), f"k3-{os.environ.get('PYTEST_XDIST_TESTRUNUID') or uuid4().hex}")
HUB_CACHE = _RUN / "hub"
DEFAULTS = dict.fromkeys(_NOT_INHERITED) | {
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_CACHE": str(HUB_CACHE),
    "HF_MODULES_CACHE": str(_RUN / "modules"),  # transformers copies a checkpoint's code here
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
    "PYTHONPATH": str(ROOT),
}

# A fork cannot honour a variable that an import has already read. These are read later.
_READ_AFTER_THE_HOSTS_IMPORT = re.compile(
    r"K3_(CACHE_\w+|KERNELS|PROJECTIONS|ROUNDED_DIR)|OMP_NUM_THREADS|SGLANG_DISTRIBUTED_\w+|"
    r"SGLANG_MAMBA_CONV_DTYPE|"
    r"VLLM_(ENABLE_V1_MULTIPROCESSING|SERVER_DEV_MODE|WORKER_MULTIPROC_METHOD|BATCH_INVARIANT"
    r"|SSM_CONV_STATE_LAYOUT|ENABLE_RESPONSES_API_STORE|USE_RUST_FRONTEND)"
)
_READ_AFTER_THE_LIBRARIES_IMPORT = re.compile(
    r"(K3|VLLM|SGLANG|XDG)_\w+|PYTHONPATH|OMP_NUM_THREADS"
)
_LIBRARIES = ("torch", "torch._dynamo", "torch._inductor.config", "transformers.modeling_utils")
_LIBRARIES += ("fastapi", "openai.types.chat", "openai.types.responses", "aiohttp")


def host_python(host):
    """`K3_TEST_<HOST>_PYTHON`, else the Makefile's environment, else this interpreter."""
    if named := os.environ.get(f"K3_TEST_{host.upper()}_PYTHON"):
        return Path(named)
    if (made := ROOT / ".venvs" / host / "bin" / "python").exists():
        return made
    if find_spec(host):
        return Path(sys.executable)
    pytest.skip(f"{host} is not installed; `make {host}` installs it")


def quick_python(host, env=None, imported=True):
    """The quickest stand-in for the host's `python` that honours `env`. Its command is beside it.

    With `imported=False` the child imports the host itself, as a test of the entry points needs.
    """
    if os.environ.get("K3_TEST_NO_FORK") or sys.platform != "linux":
        return host_python(host)
    if imported and all(map(_READ_AFTER_THE_HOSTS_IMPORT.fullmatch, env or ())):
        return _fork_server(host, import_module(f"tests.hosts.{host}_host").MODULES)
    if all(map(_READ_AFTER_THE_LIBRARIES_IMPORT.fullmatch, env or ())):
        return _fork_server(host, _LIBRARIES)
    return host_python(host)


@cache
def _fork_server(host, modules):
    python, folder = host_python(host), _RUN / f"{host}-{modules[0].partition('.')[0]}"
    address, stand_in, ready = folder / "socket", folder / "python", folder / "ready"
    try:
        folder.mkdir(parents=True)
    except FileExistsError:  # another worker has started it, or is about to
        deadline = time.monotonic() + 60
        while not ready.exists():
            assert time.monotonic() < deadline
            time.sleep(0.05)
        return stand_in
    client = f'"{python}" -IS "{Path(__file__).with_name("fork_client.py")}" "{address}"'
    for name, words in {"python": client, host: f'{client} "{python.with_name(host)}"'}.items():
        stand_in.with_name(name).write_text(f'#!/bin/sh\nexec {words} "$@"\n')
        stand_in.with_name(name).chmod(0o700)
    with socket.create_server(str(address), family=socket.AF_UNIX) as listener:
        command = [python, "-m", "tests.hosts.fork_server", listener.fileno(), stand_in, *modules]
        server = Child(command, pass_fds=[listener.fileno()])
    atexit.register(lambda: (server.stop(), shutil.rmtree(_RUN, ignore_errors=True)))
    ready.touch()
    return stand_in


def run(host, *arguments, env=None, timeout=600, imported=False):
    """Runs the host's Python to its end. Returns the exit status and all output."""
    with Child([quick_python(host, env, imported), *arguments], env) as child:
        return child.wait(timeout), child.log


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Watched(Process):
    """A process whose log is shown when a test fails."""

    running: ClassVar = set()

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.running.add(self)

    @property
    def excerpt(self):
        """Around the first error, which is the cause of the later ones; or else the end."""
        log = self.log
        first = re.search(r" ERROR .*Traceback|^Traceback", log, re.MULTILINE)
        return log[max(0, first.start() - 500) :][:9000] if first else log[-6000:]

    def __exit__(self, kind, error, trace):
        if isinstance(error, Exception):
            print(self.excerpt)
        self.stop()

    def stop(self):
        self.running.discard(self)
        super().stop()


class Child(Watched):
    """Any program, run in an empty folder."""

    def __init__(self, command, env=None, **popen):
        self._cwd = tempfile.TemporaryDirectory()
        super().__init__(command, DEFAULTS | (env or {}), cwd=self._cwd.name, **popen)

    def stop(self):
        super().stop()
        self._cwd.cleanup()
