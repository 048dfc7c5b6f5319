"""A host's offline engine with its defaults, run as a child of the cache's benchmark.

    python -m benchmarks.host_engines HOST MODEL DESCRIPTOR

It answers each line of `[prompts, new tokens]` with `[seconds, cached tokens]`.
"""

import json
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from types import TracebackType
from typing import IO, Self

import psutil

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


class HostEngine:
    """The parent's side."""

    def __init__(
        self, host: str, python: Path, model: Path, env: dict[str, str], log: IO[str]
    ) -> None:
        ours, theirs = socket.socketpair()
        with ours, theirs:
            command = [
                str(python),
                "-m",
                __name__,
                host,
                str(model.resolve()),
                str(theirs.fileno()),
            ]
            self.process = subprocess.Popen(
                command, cwd=ROOT, env=env, stdout=log, stderr=log, pass_fds=[theirs.fileno()]
            )
            self._channel = ours.makefile("rw")
        self._log_name = log.name

    def run(self, prompts: Prompts, new_tokens: int) -> tuple[float, int]:
        print(json.dumps([prompts, new_tokens]), file=self._channel, flush=True)
        if not (line := self._channel.readline()):
            raise SystemExit(f"The engine stopped. See {self._log_name}")
        seconds, cached = json.loads(line)
        return seconds, cached

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        family = self._family()
        self._channel.close()
        for process in psutil.wait_procs(family, timeout=30)[1]:
            process.kill()

    def _family(self) -> list[psutil.Process]:
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]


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
