"""Runs the chosen cases in each engine in turn, and gathers the report."""

import mmap
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import torch

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.cli.bench import divergence, long_context, overhead, ranks, speculation
from k3_plugin.cli.bench.cases import SPEED_CASES, STEPS, Case
from k3_plugin.cli.bench.engine import Engine
from k3_plugin.cli.bench.limits import Limits, disk_bytes_per_second, drop_from_memory
from k3_plugin.cli.bench.llama import Llama
from k3_plugin.cli.bench.rounds import LIMIT, Rounds
from k3_plugin.cli.probing.tiny_checkpoint import write_tiny_checkpoint
from k3_plugin.cli.reporting.text import progress
from k3_plugin.errors import K3Error
from k3_plugin.hosts.launch import REPORT_CACHE_HITS, Server
from k3_plugin.model.config import K3Config
from k3_plugin.serving.choices import choose_kernels
from k3_plugin.serving.numerics import Numerics
from k3_plugin.system.machine import available_bytes

Report = dict[str, Any]
Timer = Callable[[Case], float]  # runs a case once, and gives its tokens a second
Timers = Mapping[str, Timer]  # by the engine's name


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
    report: Report = field(default_factory=dict)
    # Every speed of an engine in a case.
    samples: dict[tuple[str, str], list[float]] = field(default_factory=lambda: defaultdict(list))

    def run(self) -> None:
        """Fills `report`. It is marked as incomplete if the run ends early."""
        torch.set_num_threads(self.threads)
        kernels = choose_kernels("cpu", torch.device("cpu")).kernels
        raw = read_json(self.model / "config.json")
        config = K3Config.from_dict(raw)
        self._check_context(raw.get("text_config", raw).get("max_position_embeddings"))
        if "ranks" in self.cases:
            ranks.check_threads(self.threads)
        readings = [Limits.measure()]
        machine: Report = {"cpu": _processor(), "kernels": kernels.description}
        if self.memory:
            machine["memory_bytes"] = self.memory
            machine["disk_bytes_per_second"] = disk_bytes_per_second(self._weight_files()[0])

        def limit(case: Case) -> float:
            readings.append(Limits.measure())
            return readings[-1].tokens_per_second(config, case)

        rivals = {name: peer.tokens_per_second for name, peer in self.peers.items()}
        engines: Report = {name: {} for name in self.peers}
        jobs: dict[str, Callable[[Report], None]] = {}
        if self.memory:  # engines would evict each other's weights, so each runs alone
            jobs = {name: partial(self._time_alone, name, rivals[name]) for name in rivals}
        for host, mode in product(self.hosts, self.modes):
            name = host.name if mode == "exact" else f"{host.name} {mode}"
            beside = {} if self.memory else {**rivals, LIMIT: limit}
            jobs[name] = partial(self._time_host, name, host, mode, config, beside)

        self.report.update(engines=engines, incomplete=True)
        try:
            with holding_all_but(self.memory):
                for name, job in progress(jobs.items(), "engines", len(jobs)):
                    # How a file first comes into memory decides the size of its pages.
                    for path in self._weight_files():
                        drop_from_memory(path)
                    job(engines.setdefault(name, {}))
        finally:
            limits, cases = Limits.typical(readings), self._speed_cases
            self.report["machine"] = machine | limits._asdict()
            self.report["limit"] = {n: limits.tokens_per_second(config, cases[n]) for n in cases}
            for name, result in engines.items():
                speeds = {case: self.samples[name, case] for case in cases}
                result["tokens_per_second"] = {case: median(s) for case, s in speeds.items() if s}
        if "divergence" in self.cases:
            self.report["divergence"] = self._divergences(config)
        del self.report["incomplete"]

    @property
    def _speed_cases(self) -> dict[str, Case]:
        return {name: case for name, case in SPEED_CASES.items() if name in self.cases}

    def _check_context(self, longest: int | None) -> None:
        lengths = {name: case.prompt_tokens for name, case in self._speed_cases.items()}
        lengths |= {name: long_context.LONG for name in self.cases if name.endswith("-context")}
        for name, length in lengths.items():
            if longest and (needed := length + STEPS + 1) > longest:
                raise K3Error(
                    f"{name} needs a context of {needed:,} tokens, but the model has {longest:,}."
                )

    def _weight_files(self) -> list[Path]:
        shards = sorted(self.model.glob("*.safetensors"), key=lambda path: -path.stat().st_size)
        return [*shards, *(peer.gguf for peer in self.peers.values())]

    def _race(self, timers: Timers, case_name: str) -> Rounds:
        case = SPEED_CASES[case_name]

        def record(name: str) -> float:
            self.samples[name, case_name].append(speed := timers[name](case))
            return speed

        contenders = {name: partial(record, name) for name in timers}
        return Rounds(contenders, 1 if case.is_long else self.repeats)

    def _time_alone(self, name: str, timer: Timer, _result: Report) -> None:
        for case in self._speed_cases:
            self._race({name: timer}, case)

    def _time_host(
        self, name: str, host: Path, mode: str, config: K3Config, rivals: Timers, result: Report
    ) -> None:
        if self._speed_cases or "start" in self.cases:
            started = time.perf_counter()
            with self._serving(host, mode, config) as engine:
                start_seconds = time.perf_counter() - started
                with engine.sampling_memory() as memory:
                    # This brings the weights into memory.
                    first = engine.generate(engine.prompt(32 if self._speed_cases else 1), 1)
                result.update(
                    kernels=engine.kernels(),
                    start_seconds=start_seconds,
                    first_token_seconds=first.arrivals[0] - first.sent,
                    private_bytes=max(memory),
                )

                def timer(case: Case) -> float:
                    if self.peers and not self.memory:  # a peer's turn may have evicted weights
                        engine.generate(engine.prompt(32), 1)
                    return engine.tokens_per_second(case)

                for case in self._speed_cases:
                    read, start = psutil.disk_io_counters(), time.perf_counter()
                    rounds = self._race({**rivals, name: timer}, case)
                    result.setdefault("ratios", {})[case] = rounds.ratios(name)
                    if self.memory and read:
                        paged = psutil.disk_io_counters().read_bytes - read.read_bytes
                        rates = result.setdefault("disk_bytes_per_second", {})
                        rates[case] = paged / (time.perf_counter() - start)
                result["private_bytes"] = max(*memory, engine.private_bytes())
        if "long-context" in self.cases and mode == "exact":
            with TemporaryDirectory() as cache, self._serving(host, mode, config, cache) as engine:
                result["long_context"] = long_context.measure(engine, self.model, Path(cache))
        if "fp8-context" in self.cases and mode == "exact":
            with TemporaryDirectory() as cache, ExitStack() as servers:
                engines = {
                    kind: servers.enter_context(
                        self._serving(host, mode, config, cache, pages=kind)
                    )
                    for kind in long_context.PAGES
                }
                result["fp8_context"] = long_context.compare_pages(engines, self.model, Path(cache))
        if "speculation" in self.cases:
            with (
                self._serving(host, mode, config) as plain,
                self._serving(host, mode, config, drafts=True) as drafting,
            ):
                result["speculation"] = speculation.measure(plain, drafting, config, self.repeats)
        if "overhead" in self.cases and mode == "exact":
            result["overhead_seconds"] = self._time_overhead(host)
        if "ranks" in self.cases:
            halved = replace(self, threads=self.threads // 2)
            with (
                self._serving(host, mode, config) as one,
                halved._serving(host, mode, config, more_flags=ranks.FLAGS) as two,
            ):
                result["ranks"] = ranks.measure(one, two, self.repeats)

    def _time_overhead(self, host: Path) -> Report:
        with TemporaryDirectory() as scratch:
            toy = write_tiny_checkpoint(Path(scratch, "toy"), overhead.DEEP_CONFIG, torch.bfloat16)
            config = K3Config.from_dict(overhead.DEEP_CONFIG)
            with replace(self, model=toy)._serving(host, "exact", config) as engine:
                return overhead.step_seconds(engine, self.repeats)

    @contextmanager
    def _serving(
        self,
        host: Path,
        mode: str,
        config: K3Config,
        cache: str = "",
        drafts: bool = False,
        pages: str = "bf16",
        more_flags: Sequence[str] = (),
    ) -> Iterator[Engine]:
        deterministic = mode == "deterministic"
        variables = {
            "OMP_NUM_THREADS": str(self.threads),
            "K3_KERNELS": "cpu",
            "K3_PROJECTIONS": mode if mode in ("int8", "int4") else "exact",
            "VLLM_BATCH_INVARIANT": str(int(deterministic)),
            "K3_CACHE_DIR": cache,
            "K3_CACHE_RAM": "0" if cache else "",
        }
        flags = ["--enable-deterministic-inference"] * (deterministic and host.name == "sglang")
        flags += [*long_context.PAGES[pages].flags, *more_flags]
        if drafts:
            draft_variables, draft_flags = speculation.settings(host.name)
            variables, flags = variables | draft_variables, flags + draft_flags
        with Server(host, self.model, variables, [*flags, REPORT_CACHE_HITS[host.name]]) as server:
            yield Engine(server.wait_until_ready(), config.vocab_size)

    def _divergences(self, config: K3Config) -> Report:
        """Measures how far each engine is from the released weights run in fp32."""
        prompt = divergence.draw_prompt(config.vocab_size)
        run = partial(divergence.log_probabilities, self.model, prompt)
        exact = run(torch.float32, Numerics())
        results = {name: peer.divergence(prompt, exact) for name, peer in self.peers.items()}
        for mode, (dtype, numerics) in divergence.MODES.items():
            results[f"k3-plugin {mode}"] = divergence.between(exact, run(dtype, numerics))
        return results


@contextmanager
def holding_all_but(memory: int | None) -> Iterator[None]:
    spare = available_bytes() - memory if memory else 0
    with mmap.mmap(-1, max(spare, 1), flags=mmap.MAP_PRIVATE) as held:
        # Small pages would leave the rest in fragments, unlike a smaller machine's memory.
        with suppress(OSError):
            held.madvise(mmap.MADV_HUGEPAGE)
        for page in range(0, spare, mmap.PAGESIZE):
            held[page] = 1
        yield


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "unknown"
