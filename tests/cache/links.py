"""What stands between a client and a real server on loopback: distance, and S3's 503."""

import fcntl
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from queue import SimpleQueue

import pytest

_REQUEST = re.compile(rb"(GET|PUT|POST|DELETE|HEAD) (\S+) HTTP/1\.1\r\n")
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
_CHUNK = 1 << 20


def _in_background(work, *arguments):
    def run():
        with suppress(OSError):
            work(*arguments)

    threading.Thread(target=run, daemon=True).start()


class Link(closing):
    """Forwards a port to a server's. Each call reaches the server `delay` seconds late.

    Of HTTP it notes each request's head, and answers the next `refusals` GETs with 503 itself.
    While `is_open` is clear, it holds back all that clients send.
    """

    def __init__(self, server_port, delay=0.0):
        if not hasattr(os, "splice"):
            pytest.skip("needs Linux's splice")
        super().__init__(self)
        self.delay, self.refusals, self.requests = delay, 0, []
        self.is_open = threading.Event()
        self.is_open.set()
        self._sockets = [socket.create_server(("127.0.0.1", 0), backlog=1024)]
        self.port = self._sockets[0].getsockname()[1]
        _in_background(self._accept, server_port)

    def close(self):
        """What it still holds back is lost."""
        for each in self._sockets:
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)
            each.close()
        self.is_open.set()

    def _accept(self, server_port):
        while True:
            client, pending = self._sockets[0].accept()[0], SimpleQueue()
            server = socket.create_connection(("127.0.0.1", server_port))
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets.append(each)
            _in_background(self._receive, client, pending)
            _in_background(self._send, pending, server)
            _in_background(self._answer, server, client)

    def _receive(self, client, pending):
        try:
            while data := client.recv(1 << 16):
                if request := _REQUEST.match(data):
                    self.requests.append(data.partition(b"\r\n\r\n")[0].decode())
                if request and request[1] == b"GET" and self.refusals > 0:
                    self.refusals -= 1
                    head = f"HTTP/1.1 503 Slow Down\r\nContent-Length: {len(_SLOW_DOWN)}\r\n\r\n"
                    client.sendall(head.encode() + _SLOW_DOWN)
                else:
                    pending.put((time.monotonic() + self.delay, data))
        finally:
            pending.put(None)

    def _send(self, pending, server):
        for due, data in iter(pending.get, None):
            time.sleep(max(0, due - time.monotonic()))
            self.is_open.wait()
            server.sendall(data)
        server.shutdown(socket.SHUT_RDWR)

    def _answer(self, server, client):
        """Through a pipe, which copies nothing, so that a benchmark does not measure the link."""
        out, into = os.pipe()
        try:
            with suppress(OSError):
                fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, _CHUNK)
            while size := os.splice(server.fileno(), into, _CHUNK):
                while size:
                    size -= os.splice(out, client.fileno(), size)
            client.shutdown(socket.SHUT_RDWR)
        finally:
            server.close()
            client.close()
            os.close(out)
            os.close(into)


@contextmanager
def link_in_another_process(server_port, delay):
    """Yields its port. In ours, its threads and the client's would queue for one interpreter."""
    command = [sys.executable, __file__, str(server_port), str(delay)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        yield int(child.stdout.readline())


if __name__ == "__main__":
    with Link(int(sys.argv[1]), float(sys.argv[2])) as link:
        print(link.port, flush=True)
        sys.stdin.read()  # until the parent leaves
