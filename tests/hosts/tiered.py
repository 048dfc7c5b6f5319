"""A host's server with the tiered cache on, and what a user can see of that cache."""

from importlib import import_module

from prometheus_client.parser import text_string_to_metric_families

from k3_plugin.cache.admin.explain import explain
from k3_plugin.cache.format.keys import extend_page_hashes
from k3_plugin.serving.cache_identity import describe_checkpoint
from tests.cache.servers import wait_for
from tests.cache.world import Node
from tests.hosts.expected import assert_right
from tests.hosts.server import Server


class TieredServer(Server):
    numerics = None

    def __init__(self, host, model, folder, env=None, flags=(), **options):
        self.model, self.folder = model, folder
        self.dtype = options.get("dtype", "float32") or "bfloat16"
        reporting = import_module(f"tests.hosts.{host}_host").Api.REPORTING_FLAGS
        env = {"K3_CACHE_DIR": str(folder)} | (env or {})
        super().__init__(host, model, env, [*reporting, *flags], **options)

    def __enter__(self):
        try:
            return self.wait_until_ready()
        except BaseException:
            self.stop()
            raise

    def ask(self, prompt, salt=None, max_tokens=4):
        """From an empty host cache. Checks the answer, and returns the tokens that were cached."""
        self.api.evict()
        answer = self.api.complete(prompt, max_tokens, salt)
        assert_right(self.model, [prompt], [answer])
        return answer.cached

    def store(self, prompt, salt=None):
        cached = self.ask(prompt, salt)
        self.wait_until_stored(prompt, salt)
        return cached

    def wait_until_stored(self, prompt, salt=None, **settings):
        """SGLang's snapshot of a prompt that ends on a page serves only longer prompts."""
        longer, needed = [*prompt, 0], (len(prompt) - 1) // 64 * 64
        with self.view(**settings) as node:
            wait_for(
                lambda: explain(node.store, longer, salt).restored_tokens >= needed, "a write", 30
            )

    def stored_tokens(self, prompt, salt=None, **settings):
        with self.view(**settings) as node:
            return explain(node.store, prompt, salt).restored_tokens

    def view(self, folder=None, **settings):
        """Another handle on the server's store, keyed with no help from the host."""
        model = describe_checkpoint(self.model, self.folder, self.dtype, self.numerics)
        return Node(folder or self.folder, *model, **settings)

    def file(self, prompt, kind):
        with self.view() as node:
            return node.file(extend_page_hashes([], prompt[:-1]), kind)

    def samples(self):
        families = text_string_to_metric_families(
            self.http.get("/metrics", follow_redirects=True).text
        )
        return [s for family in families for s in family.samples if s.name.startswith("k3_cache_")]

    def metric(self, name, **labels):
        self.api.complete([1], 1)  # background work is reported with the next step
        return sum(
            sample.value
            for sample in self.samples()
            if sample.name == f"k3_cache_{name}" and labels.items() <= sample.labels.items()
        )

    def assert_reports(self, cause):
        wait_for(lambda: self.metric("faults_total", cause=cause), f"a count of {cause}", 30)
        assert f": {cause} (" in self.log
