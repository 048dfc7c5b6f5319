"""Runs the chosen cases in each engine in turn, and gathers the report."""

import mmap
import re
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.cli.tools.bench import divergence, long_context
from k3_plugin.cli.tools.bench.cases import SPEED_CASES, STEPS, Case
from k3_plugin.cli.tools.bench.engine import Engine
from k3_plugin.cli.tools.bench.limits import Limits, disk_bytes_per_second, drop_from_memory
from k3_plugin.cli.tools.bench.llama import Llama
from k3_plugin.cli.tools.probing.launch import launch
from k3_plugin.cli.tools.reporting.text import progress
from k3_plugin.errors import K3Error
from k3_plugin.machine import available_bytes
from k3_plugin.model.config import K3Config
from k3_plugin.selection import choose_kernels

Report = dict[str, Any]


@dataclass(frozen=True)
class Suite:
    model: Path
    hosts: Sequence[Path]
    modes: Sequence[str]
    cases: Sequence[str]
    peers: Mapping[str, Llama]
    threads: int
    repeats: int
    memory: int | None  # to leave available, so that a model need not fit

    def run(self) -> Report:
        torch.set_num_threads(self.threads)
        kernels = choose_kernels("cpu", torch.device("cpu")).kernels
        raw = read_json(self.model / "config.json")
        config = K3Config.from_dict(raw)
        self._check_context(raw.get("text_config", raw).get("max_position_embeddings"))
        limits = Limits.measure()
        machine = {"cpu": _processor(), "kernels": kernels.description, **limits._asdict()}
        report: Report = {
            "machine": machine,
            "limit": {n: limits.tokens_per_second(config, c) for n, c in self._speed_cases.items()},
            "engines": {},
        }
        if self.memory:
            machine["memory_bytes"] = self.memory
            machine["disk_bytes_per_second"] = disk_bytes_per_second(self._weight_files()[0])

        jobs: dict[str, Callable[[], Report]] = {
            name: partial(self._time_peer, peer) for name, peer in self.peers.items()
        }
        for host in self.hosts:
            for mode in self.modes:
                name = host.name if mode == "exact" else f"{host.name} {mode}"
                jobs[name] = partial(self._time_host, host, mode, config, limits)
        with _holding_all_but(self.memory):
            for name, job in progress(jobs.items(), "engines", len(jobs)):
                for path in self._weight_files() if self.memory else ():
                    drop_from_memory(path)
                report["engines"][name] = job()
        if "divergence" in self.cases:
            report["divergence"] = self._divergences(config)
        return report

    @property
    def _speed_cases(self) -> dict[str, Case]:
        return {name: case for name, case in SPEED_CASES.items() if name in self.cases}

    def _check_context(self, longest: int | None) -> None:
        lengths = {name: case.prompt_tokens for name, case in self._speed_cases.items()}
        if "long-context" in self.cases:
            lengths["long-context"] = long_context.LONG
        for name, length in lengths.items():
            if longest and (needed := length + STEPS + 1) > longest:
                raise K3Error(
                    f"{name} needs a context of {needed:,} tokens, but the model has {longest:,}."
                )

    def _weight_files(self) -> list[Path]:
        shards = sorted(self.model.glob("*.safetensors"), key=lambda path: -path.stat().st_size)
        return [*shards, *(peer.gguf for peer in self.peers.values())]

    def _time_peer(self, peer: Llama) -> Report:
        cases = self._speed_cases.items()
        return {"tokens_per_second": {n: peer.tokens_per_second(c, self.repeats) for n, c in cases}}

    def _time_host(self, host: Path, mode: str, config: K3Config, limits: Limits) -> Report:
        result: Report = {"tokens_per_second": {}}
        if self._speed_cases or "start" in self.cases:
            started = time.perf_counter()
            with self._serving(host, mode, config) as engine:
                result |= {
                    "kernels": engine.kernels(),
                    "start_seconds": time.perf_counter() - started,
                }
                with engine.sampling_memory() as samples:
                    # This brings the weights into memory.
                    first = engine.generate(engine.prompt(32 if self._speed_cases else 1), 1)
                result["first_token_seconds"] = first.arrivals[0] - first.sent
                for name, case in self._speed_cases.items():
                    read, start = psutil.disk_io_counters(), time.perf_counter()
                    result["tokens_per_second"][name] = engine.tokens_per_second(case, self.repeats)
                    if self.memory and read:
                        paged = psutil.disk_io_counters().read_bytes - read.read_bytes
                        rates = result.setdefault("disk_bytes_per_second", {})
                        rates[name] = paged / (time.perf_counter() - start)
                result["private_bytes"] = max(*samples, engine.private_bytes())
        if "long-context" in self.cases and mode == "exact":
            with (
                tempfile.TemporaryDirectory() as cache,
                self._serving(host, mode, config, cache) as engine,
            ):
                result["long_context"] = long_context.measure(
                    engine, self.model, Path(cache), limits
                )
        return result

    @contextmanager
    def _serving(
        self, host: Path, mode: str, config: K3Config, cache: str = ""
    ) -> Iterator[Engine]:
        deterministic = mode == "deterministic"
        variables = {
            "OMP_NUM_THREADS": str(self.threads),
            "K3_KERNELS": "cpu",
            "K3_PROJECTIONS": "int8" if mode == "int8" else "exact",
            "VLLM_BATCH_INVARIANT": str(int(deterministic)),
            "K3_CACHE_DIR": cache,
            "K3_CACHE_RAM": "0" if cache else "",
        }
        flags = ["--enable-deterministic-inference"] * (deterministic and host.name == "sglang")
        with launch(host, self.model, variables, flags) as server:
            yield Engine(server, config.vocab_size)

    def _divergences(self, config: K3Config) -> Report:
        """From the weights as released with fp32 activations."""
        prompt = divergence.draw_prompt(config.vocab_size)
        run = partial(divergence.log_probabilities, self.model, prompt)
        exact = run(torch.float32, int8=False)
        results = {name: peer.divergence(prompt, exact) for name, peer in self.peers.items()}
        for mode in ("exact", "int8"):
            ours = run(torch.bfloat16, int8=mode == "int8")
            results[f"k3-plugin {mode}"] = divergence.between(exact, ours)
        return results


@contextmanager
def _holding_all_but(memory: int | None) -> Iterator[None]:
    spare = available_bytes() - memory if memory else 0
    with mmap.mmap(-1, max(spare, 1), flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE):
        yield


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "unknown"
