"""Tokens a second on the slice through each host, beside llama.cpp. Run it on an idle machine.

python -m benchmarks.serving SLICE [--llama-bench PROGRAM --gguf FILE]
"""

import argparse
import json
import os
import random
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import NamedTuple

from benchmarks.host_engines import ROOT, HostEngine

PROMPT_TOKENS, DECODED_TOKENS = 256, 32


class Result(NamedTuple):
    prefill: float
    decode: float
    private_bytes: int | None = None


def measure_host(host: str, python: Path, model: Path, threads: int, repeats: int) -> Result:
    rng = random.Random(0)

    def seconds(prompt_tokens: int, new_tokens: int) -> float:
        elapsed, cached = engine.run([rng.choices(range(8000), k=prompt_tokens)], new_tokens)
        assert not cached, "a prefix hit would flatter the figure"
        return elapsed

    env = os.environ | {"OMP_NUM_THREADS": str(threads), "K3_KERNELS": "cpu"}
    with (
        tempfile.NamedTemporaryFile("w", prefix=f"{host}-", suffix=".log", delete=False) as log,
        HostEngine(host, python, model, env, log) as engine,
    ):
        seconds(PROMPT_TOKENS, 2)  # brings the weights into memory
        with peak_memory(engine) as samples:
            seconds(PROMPT_TOKENS, 2)
        prefill = median(seconds(PROMPT_TOKENS, 1) for _ in range(repeats))
        # A one-token prompt is one more step of the same size.
        decode = median(seconds(1, DECODED_TOKENS) for _ in range(repeats))
    return Result(PROMPT_TOKENS / prefill, DECODED_TOKENS / decode, max(samples))


@contextmanager
def peak_memory(engine: HostEngine) -> Iterator[list[int]]:
    samples, done = [engine.private_bytes()], threading.Event()

    def sample() -> None:
        while not done.wait(0.5):
            samples.append(engine.private_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        yield samples
    finally:
        done.set()
        sampler.join()


def measure_llama(program: Path, gguf: Path, threads: int, repeats: int) -> Result:
    flags = {
        "-m": gguf,
        "-t": threads,
        "-p": PROMPT_TOKENS,
        "-n": DECODED_TOKENS,
        "-r": repeats,
        "-o": "json",
    }
    command = [str(program), *(str(word) for pair in flags.items() for word in pair)]
    prefill, decode = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    return Result(median(prefill["samples_ts"]), median(decode["samples_ts"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("slice", type=Path, help="made by benchmarks.make_slice")
    parser.add_argument(
        "--hosts", nargs="+", default=["vllm", "sglang"], choices=["vllm", "sglang"]
    )
    parser.add_argument(
        "--venvs", type=Path, default=ROOT / ".venvs", help="holds one for each host"
    )
    parser.add_argument("--llama-bench", type=Path)
    parser.add_argument("--gguf", type=Path, help="the same slice, converted by llama.cpp")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if bool(args.llama_bench) != bool(args.gguf):
        parser.error("--llama-bench and --gguf go together")

    results = {}
    if args.llama_bench:
        results["llama.cpp"] = measure_llama(
            args.llama_bench, args.gguf, args.threads, args.repeats
        )
    for host in args.hosts:
        python = args.venvs.absolute() / host / "bin" / "python"
        results[host] = measure_host(host, python, args.slice, args.threads, args.repeats)

    base = next(iter(results.values()))
    print(f"{'':10} {'prefill tok/s':>20} {'decode tok/s':>20} {'private GB':>11}")
    for name, result in results.items():
        memory = f"{result.private_bytes / 1e9:.2f}" if result.private_bytes else ""
        print(
            f"{name:10} {result.prefill:12.2f} ({result.prefill / base.prefill:.2f}x)"
            f" {result.decode:12.2f} ({result.decode / base.decode:.2f}x) {memory:>11}"
        )


if __name__ == "__main__":
    main()
