"""A host's HTTP server on loopback, started by its own command."""

import time
from importlib import import_module

import httpx

from k3_plugin.hosts.launch import free_port
from tests.hosts.options import Options
from tests.hosts.process import Child, host_python


class Server(Child):
    """`api` has `complete`, `abandon`, `preemptions` and `leaks`; see `vllm_host.Api`."""

    def __init__(self, host, folder, env=None, flags=(), **options):
        port = free_port()
        api = import_module(f"tests.hosts.{host}_host").Api
        program = host_python(host).with_name(host)
        arguments = api.serve_arguments(folder, Options(**options))
        address = ["--host", "127.0.0.1", "--port", port]
        super().__init__([program, *arguments, *address, *flags], api.ENV | (env or {}))
        self.http = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False)
        self.api = api(self.http)

    def wait_until_ready(self):
        deadline = time.monotonic() + 600
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if self.http.get("/health").is_success:
                    return self
            except httpx.TransportError:
                pass
            time.sleep(0.3)
        raise AssertionError(self.log[-8000:])

    def stop(self):
        self.http.close()
        super().stop()
