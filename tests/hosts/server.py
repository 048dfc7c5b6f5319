"""A host's HTTP server on loopback, started by its own command."""

from importlib import import_module

import httpx

from k3_plugin.hosts import launch
from tests.hosts.options import Options
from tests.hosts.process import DEFAULTS, Watched, host_python, quick_python


class Server(Watched, launch.Server):
    """`api` has `complete`, `abandon`, `preemptions` and `leaks`; see `vllm_host.Api`."""

    def __init__(self, host, folder, env=None, flags=(), forked=True, **options):
        api = import_module(f"tests.hosts.{host}_host").Api
        env = api.ENV | (env or {})
        program = (quick_python(host, env) if forked else host_python(host)).with_name(host)
        super().__init__(program, folder, DEFAULTS | env, [*api.flags(Options(**options)), *flags])
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
        self.api = api(self.http)

    def wait_until_ready(self, seconds=600):
        try:
            return super().wait_until_ready(seconds)
        except Exception:
            print(self.excerpt)  # the error holds only the log's end
            raise

    def stop(self):
        self.http.close()
        super().stop()
