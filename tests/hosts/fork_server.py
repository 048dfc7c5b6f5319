"""Imports a host once, then runs each Python command that it is sent in a fork of itself.

    python -m tests.hosts.fork_server DESCRIPTOR CLIENT MODULE...

Nearly all of a host's start is imports. A fork takes the client's arguments, environment, open
files and process group, and the client exits with the fork's status, so a caller sees no
difference. Processes that the host spawns come from here too.
"""

import fcntl
import gc
import json
import multiprocessing
import os
import runpy
import select
import signal
import socket
import sys
import time
from importlib import import_module
from pathlib import Path


def accept_jobs(listener):
    """Returns only in a fork, with the job that it is to run."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        connection, _ = listener.accept()
        if os.fork() == 0:
            break
        connection.close()
    listener.close()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(connection, 1, 250)
    with connection.makefile() as lines:
        job = json.loads(lines.readline())
    os.setpgid(0, job["group"])
    if child := os.fork():
        for descriptor in descriptors:
            os.close(descriptor)
        watch(child, connection, job["parent"])
    connection.close()
    renumber(descriptors, job["descriptors"])
    return job


def watch(child, connection, parent):
    """Reports the child's status, or kills the child if its client dies first."""
    # SGLang's scheduler tells its parent of a crash with this signal.
    if os.getpgid(parent) == os.getpgrp():
        signal.signal(signal.SIGQUIT, lambda number, _: os.kill(parent, number))
    try:
        connection.sendall(b"%d\n" % child)
        if connection in select.select([connection, os.pidfd_open(child)], [], [])[0]:
            os.kill(child, signal.SIGKILL)
        connection.sendall(b"%d\n" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    finally:
        os._exit(0)


def renumber(received, wanted):
    spare = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(wanted) + 1) for descriptor in received]
    for descriptor in received:
        os.close(descriptor)
    for descriptor, number in zip(spare, wanted, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)


def lend_titles(folder, client):
    """SGLang finds its schedulers among its children by title, and those are their clients."""
    import psutil
    import setproctitle

    set_title, cmdline = setproctitle.setproctitle, psutil.Process.cmdline

    def file_of(process):
        return folder / f"title-{process.pid}-{process.create_time()}"

    def lend(title):
        file_of(psutil.Process(client)).write_text(title)
        set_title(title)

    def lent_or_own(process):
        own = cmdline(process)
        return [file_of(process).read_text()] if own and file_of(process).exists() else own

    setproctitle.setproctitle, psutil.Process.cmdline = lend, lent_or_own


def run(arguments, environment):
    os.environ.clear()
    os.environ.update(environment)
    sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
    first, *rest = arguments
    if first == "-c":
        sys.argv = [first, *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    elif first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


def main(descriptor, client, *modules):
    # The hosts spin on this while they wait. That starves the others when ranks outnumber cores.
    os.sched_yield = lambda: time.sleep(0.001)
    gc.disable()
    for module in modules:
        import_module(module)
    gc.freeze()  # or each fork's first collection would copy every page
    gc.enable()
    multiprocessing.set_executable(client)
    sys.executable = client
    job = accept_jobs(socket.socket(fileno=int(descriptor)))
    if "sglang" in sys.modules:
        lend_titles(Path(client).parent, job["client"])
    run(job["arguments"], job["environment"])


if __name__ == "__main__":
    main(*sys.argv[1:])
