"""The child's side of `Engine`: `python -m tests.hosts.driver HOST SOCKET`."""

import json
import socket
import sys
from importlib import import_module

from tests.hosts.options import Options


def main(host, descriptor):
    with socket.socket(fileno=int(descriptor)).makefile("rw") as channel:
        folder, options = json.loads(channel.readline())
        driver = import_module(f"tests.hosts.{host}_host").Driver(folder, Options(**options))
        print("null", file=channel, flush=True)
        for line in channel:
            method, arguments = json.loads(line)
            print(json.dumps(getattr(driver, method)(**arguments)), file=channel, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
