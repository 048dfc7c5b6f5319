"""An SGLang engine with the tiered cache on, whose every hit must come from the tiers."""

from tests.cache.servers import wait_for
from tests.hosts.engine import Engine
from tests.hosts.options import Answer


class CachedEngine(Engine):
    def __init__(self, model, cache, env=None, **options):
        env = {"K3_CACHE_DIR": str(cache), "K3_CACHE_RAM": "0"} | (env or {})
        super().__init__("sglang", model, env, **options)
        self._asked = 0

    def probe(self, function, **arguments):
        return self.call("probe", function=f"tests.sglang.pool_probes.{function}", **arguments)

    def ask(self, prompt, max_tokens, replica=None, **sampling):
        """Starts from pools full of noise, and ends when all is on disk."""
        self._asked += 1
        self.call("flush")
        self.probe("scramble", seed=self._asked)
        request = {"prompt": prompt, "max_tokens": max_tokens, "sampling": sampling}
        answer = self.call("generate_on", replica=replica, **request)
        wait_for(lambda: all(self.probe("writes_finished")), "the writes", 60)
        return Answer(*answer)

    def ask_each(self, prompts, max_tokens):
        return [self.ask(prompt, max_tokens) for prompt in prompts]
