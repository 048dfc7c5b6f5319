"""The one launcher keeps its deadlines, and leaves no process behind."""

import re
import signal
import sys
from pathlib import Path

import psutil
import pytest

from k3_plugin import K3Error
from k3_plugin.hosts.launch import Process, Server
from tests.cache.servers import wait_for
from tests.hosts.process import is_alive

# It ignores SIGTERM, and its child is orphaned at once.
STUBBORN = "trap '' TERM; (sleep 600 & echo child $!); echo parent $$; sleep 600"
OWNER = f"""
import time
from k3_plugin.hosts.launch import Process
with Process(["/bin/sh", "-c", {STUBBORN!r}], {{}}) as process:
    while "parent" not in process.log:
        time.sleep(0.05)
    print(process.log, flush=True)
    time.sleep(600)
"""


def started(process):
    found = wait_for(lambda: re.search(r"child (\d+)\nparent (\d+)\n", process.log))
    pids = list(map(int, found.groups()))
    assert all(map(is_alive, pids))
    return pids


def test_a_missed_deadline_shows_the_log_and_ends_every_process():
    with Process(["/bin/sh", "-c", STUBBORN], {}) as process:
        pids = started(process)
        with pytest.raises(K3Error, match=r"(?s)did not end within 0.1 s.*parent"):
            process.wait(0.1)
    wait_for(lambda: not any(map(is_alive, pids)))


def test_nothing_outlives_an_owner_that_is_killed_outright(tmp_path):
    with Process([sys.executable, "-c", OWNER], {"TMPDIR": str(tmp_path)}) as owner:
        pids = started(owner)
        owner.process.send_signal(signal.SIGKILL)
        wait_for(lambda: not any(map(is_alive, pids)))


def test_a_program_that_cannot_start_leaves_nothing():
    before = set(psutil.Process().children())
    with pytest.raises(FileNotFoundError):
        Process(["/absent/program"], {})
    assert set(psutil.Process().children()) <= before


@pytest.mark.parametrize(
    ("script", "seconds", "cause"),
    [("echo no luck", 60, r"did not start\. .*\nno luck"), ("sleep 600", 0.3, "within 0.3 s")],
)
def test_a_server_that_never_answers(tmp_path, script, seconds, cause):
    (program := tmp_path / "vllm").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o700)
    with Server(program, Path("model"), {}) as server, pytest.raises(K3Error, match=cause):
        server.wait_until_ready(seconds)
