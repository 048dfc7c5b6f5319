"""What this machine can do at best, and so the most that any engine could reach."""

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

import torch

from k3_kernels.cpu_runtime import launch
from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.cli.bench.cases import Case
from k3_plugin.model.config import K3Config

_UNCACHED_BYTES = 2**30


class Limits(NamedTuple):
    read_bytes_per_second: float
    flops_per_second: float  # fp32 multiply-adds, counted as two
    bf16_flops_per_second: float  # more, where the kernels use bf16 dot products

    @classmethod
    def measure(cls) -> "Limits":
        """Measures the read bandwidth and the peak arithmetic, on torch's threads."""
        rows = torch.ones(256, _UNCACHED_BYTES // 1024 + 1000)
        reading = _best_seconds(partial(launch, "read_limit", torch.empty(len(rows)), rows))
        return cls(rows.nbytes / reading, _peak_flops(bf16=False), _peak_flops(bf16=True))

    @classmethod
    def typical(cls, measured: Sequence["Limits"]) -> "Limits":
        return cls(*map(median, zip(*measured, strict=True)))

    def __str__(self) -> str:
        read, fp32, bf16 = (limit / 1e9 for limit in self)
        return f"{read:.1f} GB/s read, {fp32:.0f} GFLOP/s in fp32 and {bf16:.0f} in bf16"

    def seconds(self, size: float, flops: float, *, bf16: bool = False) -> float:
        peak = self.bf16_flops_per_second if bf16 else self.flops_per_second
        return max(size / self.read_bytes_per_second, flops / peak)

    def tokens_per_second(self, config: K3Config, case: Case) -> float:
        """Bounds a case's speed, if each released weight is read once a pass. Ignores attention."""
        tokens = case.tokens_a_pass
        size = flops = 0.0
        for name, part in tensor_slices(config).items():
            values, stored = part.held, part.stored_bytes
            if moe := config.moe_of(name):
                share = moe.routing.top_k / moe.experts
                size += stored * (1 - (1 - share) ** tokens)
                flops += 2 * values * share * tokens
            elif name != "embed_tokens.weight":
                size += stored
                flops += 2 * values * (case.sequences if name == "lm_head.weight" else tokens)
        return tokens / self.seconds(size, flops, bf16=True)

    def mla_seconds(self, config: K3Config, context: int) -> float:
        """Bounds the time of one decode step's attention, over every MLA layer."""
        mla, rows = config.mla, config.num_mla_layers * context
        products = mla.heads * (2 * mla.latent_rank + mla.rope_size)
        return self.seconds(rows * 2 * mla.cache_width, rows * 2 * products)


def expert_share_of_bytes(config: K3Config) -> float:
    """Returns the share of the bytes that one token reads which its routed experts take."""
    dense = experts = 0.0
    for name, part in tensor_slices(config).items():
        if moe := config.moe_of(name):
            experts += part.stored_bytes * moe.routing.top_k / moe.experts
        elif name != "embed_tokens.weight":
            dense += part.stored_bytes
    return experts / (dense + experts)


def disk_bytes_per_second(path: Path) -> float:
    """Times one sequential read of a file, after dropping it from the page cache."""
    drop_from_memory(path)
    buffer, done, start = bytearray(2**24), 0, time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while done < 2 * _UNCACHED_BYTES and (count := file.readinto(buffer)):
            done += count
    return done / (time.perf_counter() - start)


def drop_from_memory(path: Path) -> None:
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _peak_flops(bf16: bool) -> float:
    done = torch.empty(64 * torch.get_num_threads())
    seconds = _best_seconds(partial(launch, "fma_limit", done, 2**24, 1.0, bf16))
    return 2 * float(done.sum()) / seconds


def _best_seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return min(once() for _ in range(7))
