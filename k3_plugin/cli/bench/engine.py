"""Times a host's server by the moments at which its tokens arrive."""

import json
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil

from k3_plugin.cli.bench.cases import STEPS, Case
from k3_plugin.errors import K3Error
from k3_plugin.hosts.launch import Server

# Tokens are then as good as random, as llama-bench's are. A greedy model with random weights soon
# repeats itself, and would keep to the same few experts.
_TEMPERATURE = 2.0


class Timeline(NamedTuple):
    sent: float
    arrivals: list[float]  # of each token
    cached_tokens: int


class Engine:
    def __init__(self, server: Server, vocab_size: int) -> None:
        self.server, self._vocab_size, self._rng = server, vocab_size, random.Random(0)

    def kernels(self) -> str:
        """Returns the kernels that the server names, so that a fallback shows in the results."""
        found = re.search(r"with kernels: (.*)", self.server.log)
        if not found:
            raise K3Error(f"{self.server.name} serves its own model. k3 bench is for CPUs.")
        return found[1].strip()

    def prompt(self, tokens: int) -> list[int]:
        return self._rng.choices(range(self._vocab_size // 2), k=tokens)

    def tokens_per_second(self, case: Case) -> float:
        return self._prefill(case) if case.prompt_tokens else self._decode(case)

    def generate(
        self, prompt: Sequence[int], tokens: int, bias: Mapping[int, float] | None = None
    ) -> Timeline:
        path, body = self._request(prompt, tokens, bias)
        timeline, cached = Timeline(time.perf_counter(), [], 0), 0
        url = self.server.url + path
        with (
            suppress(httpx.TransportError),
            httpx.stream("POST", url, json=body, timeout=None, trust_env=False) as reply,
        ):
            if not reply.is_success:
                raise K3Error(
                    f"{self.server.name} refused a request: {reply.read().decode()[:300]}"
                )
            for line in filter(lambda line: line.startswith("data: {"), reply.iter_lines()):
                event = json.loads(line.removeprefix("data: "))
                facts = event.get("meta_info") or event.get("usage") or {}
                done = facts.get("completion_tokens", 0)
                timeline.arrivals.extend([time.perf_counter()] * (done - len(timeline.arrivals)))
                cached = (facts.get("prompt_tokens_details") or facts).get("cached_tokens", cached)
        if len(timeline.arrivals) != tokens:
            raise self.server.failure("stopped before its last token")
        return timeline._replace(cached_tokens=cached)

    def private_bytes(self) -> int:
        """Adds up the memory of the server's processes, less mapped files."""
        parent, total = psutil.Process(self.server.process.pid), 0
        for process in (parent, *parent.children(recursive=True)):
            with suppress(OSError):
                rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
                total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup))) * 1024
        return total

    @contextmanager
    def sampling_memory(self) -> Iterator[list[int]]:
        """Samples `private_bytes` for its peak. Sampling stalls the server, so time nothing."""
        samples, done = [self.private_bytes()], threading.Event()

        def sample() -> None:
            while not done.wait(0.5):
                samples.append(self.private_bytes())

        with ThreadPoolExecutor(1) as sampler:
            sampler.submit(sample)
            try:
                yield samples
            finally:
                done.set()
        samples.append(self.private_bytes())

    def _prefill(self, case: Case) -> float:
        timeline = self.generate(self.prompt(case.prompt_tokens), 1)
        assert not timeline.cached_tokens, "a prefix hit would flatter the figure"
        return case.prompt_tokens / (timeline.arrivals[0] - timeline.sent)

    def _decode(self, case: Case) -> float:
        """Counts only while all of the sequences are decoding."""
        prompts = [self.prompt(1) for _ in range(case.sequences)]
        # No `with`, which would make an interrupted run wait for the replies.
        clients = ThreadPoolExecutor(len(prompts))
        runs = [t.arrivals for t in clients.map(self.generate, prompts, [STEPS + 1] * len(prompts))]
        start, end = max(run[0] for run in runs), min(run[-1] for run in runs)
        together = [[moment for moment in run if start <= moment <= end] for run in runs]
        if min(map(len, together)) < 2:
            raise K3Error(f"{self.server.name} did not run {len(runs)} sequences at once.")
        return sum((len(run) - 1) / (run[-1] - run[0]) for run in together)

    def _request(
        self, prompt: Sequence[int], tokens: int, bias: Mapping[int, float] | None
    ) -> tuple[str, dict[str, Any]]:
        sampling = {"temperature": _TEMPERATURE, "ignore_eos": True, "logit_bias": bias}
        if self.server.name == "sglang":  # its OpenAI routes need a tokenizer
            options = {"max_new_tokens": tokens, **sampling}
            return "/generate", {"input_ids": prompt, "sampling_params": options, "stream": True}
        usage = {"include_usage": True, "continuous_usage_stats": True}
        streaming = {"stream": True, "stream_options": usage, "return_token_ids": True}
        return "/v1/completions", {"prompt": prompt, "max_tokens": tokens, **sampling, **streaming}
