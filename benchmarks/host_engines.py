"""A host's offline engine with its defaults, run as a child of the cache's benchmark.

    python -m benchmarks.host_engines HOST MODEL DESCRIPTOR

It answers each line of `[prompts, new tokens]` with `[seconds, cached tokens]`.
"""

import json
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from k3_plugin.errors import K3Error
from k3_plugin.hosts.launch import START_SECONDS, Process, Variables

ROOT = Path(__file__).resolve().parents[1]
Prompts = list[list[int]]
Generate = Callable[[Prompts, int], int]


def start_vllm(model: str) -> Generate:
    from vllm import LLM, SamplingParams

    llm = LLM(model)

    def generate(prompts: Prompts, count: int) -> int:
        sampling = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        outputs = llm.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
        assert all(len(output.outputs[0].token_ids) == count for output in outputs)
        return sum(output.num_cached_tokens for output in outputs)

    return generate


def start_sglang(model: str) -> Generate:
    import sglang

    engine = sglang.Engine(model_path=model)

    def generate(prompts: Prompts, count: int) -> int:
        sampling = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        facts = [
            r["meta_info"] for r in engine.generate(input_ids=prompts, sampling_params=sampling)
        ]
        assert all(fact["completion_tokens"] == count for fact in facts)
        return sum(fact["cached_tokens"] for fact in facts)

    return generate


class HostEngine(Process):
    """The parent's side."""

    def __init__(self, host: str, python: Path, model: Path, variables: Variables) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [python, "-m", __name__, host, model.resolve(), theirs.fileno()]
            super().__init__(command, variables, cwd=ROOT, pass_fds=[theirs.fileno()])
            ours.settimeout(START_SECONDS)
            self._channel = ours.makefile("rw")

    def run(self, prompts: Prompts, new_tokens: int) -> tuple[float, int]:
        print(json.dumps([prompts, new_tokens]), file=self._channel, flush=True)
        if not (line := self._channel.readline()):
            raise self.failure("stopped")
        seconds, cached = json.loads(line)
        return seconds, cached

    def stop(self) -> None:
        """Lets the engine finish the cache's writes first."""
        self._channel.close()
        with suppress(K3Error):
            self.wait(30)
        super().stop()


def main(host: str, model: str, descriptor: str) -> None:
    generate = {"vllm": start_vllm, "sglang": start_sglang}[host](model)
    with socket.socket(fileno=int(descriptor)).makefile("rw") as channel:
        for line in channel:
            prompts, new_tokens = json.loads(line)
            start = time.perf_counter()
            cached = generate(prompts, new_tokens)
            print(json.dumps([time.perf_counter() - start, cached]), file=channel, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
