"""Stands in for a host's `python`: `fork_client.py SOCKET ARGUMENTS...`. See `fork_server.py`."""

import json
import os
import signal
import socket
import sys


def open_descriptors():
    names = [int(name) for name in os.listdir("/dev/fd")]  # noqa: PTH208 (pathlib is slow to import)
    return [number for number in names if os.path.exists(f"/dev/fd/{number}")]  # noqa: PTH110


def main(address, *arguments):
    descriptors = open_descriptors()
    job = {
        "arguments": arguments,
        "environment": dict(os.environ),
        "descriptors": descriptors,
        "group": os.getpgrp(),
        "parent": os.getppid(),
        "client": os.getpid(),
    }
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(address)
        socket.send_fds(connection, [b" "], descriptors)
        connection.sendall(json.dumps(job).encode() + b"\n")
        replies = connection.makefile()
        child = int(replies.readline())
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGQUIT):
            signal.signal(number, lambda number, _: os.kill(child, number))
        return int(replies.readline() or 1)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
