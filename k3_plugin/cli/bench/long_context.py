"""Decoding at 32K tokens: against 3K, and with fp8 pages against bf16.

A CPU takes most of an hour to prefill that much. So random states are put in a tiered cache under
the prompts' keys, and the server restores them: attention costs the same whatever the values.
"""

import logging
from collections.abc import Mapping
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch

from k3_plugin.cache.api import CacheSettings, PageViews, TieredCache, extend_page_hashes
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.cli.bench.engine import Engine
from k3_plugin.cli.bench.limits import Limits
from k3_plugin.cli.bench.rounds import Rounds
from k3_plugin.errors import K3Error
from k3_plugin.serving.cache_identity import cache_config, describe_checkpoint

SHORT, LONG = 3072, 32768
_PREFILLED = 128  # the last tokens are computed, so that a prefill's memory counts too
# MLA adds a tenth to a step, which is less than a shared machine drifts. So turns are short.
_ROUNDS, _STEPS_A_ROUND = 60, 3


class Pages(NamedTuple):
    dtype: torch.dtype
    flags: tuple[str, ...]  # the same in both hosts


PAGES = {
    "bf16": Pages(torch.bfloat16, ()),
    "fp8": Pages(torch.float8_e4m3fn, ("--kv-cache-dtype", "fp8_e4m3")),
}


def measure(engine: Engine, model: Path, cache: Path) -> dict[str, Any]:
    config = cache_config(read_json(model / "config.json"))
    prompts, peaks = {}, []
    # The first is a warm-up. The third shows what any new request adds: its blocks of KDA state.
    for length in (SHORT, SHORT, SHORT, LONG):
        prompts[length], peak = _restore(engine, length, model, cache)
        peaks.append(peak)

    contenders = {str(n): partial(_step_seconds, engine, prompt) for n, prompt in prompts.items()}
    readings = [Limits.measure()]
    steps = Rounds(contenders, _ROUNDS).samples
    readings.append(Limits.measure())
    added = median(long - short for short, long in zip(*steps.values(), strict=True))
    roofline = Limits.typical(readings).mla_seconds(config, LONG - SHORT)
    return {
        "step_seconds": {length: median(seconds) for length, seconds in steps.items()},
        "added_seconds": added,
        "mla_share_of_roofline": roofline / added if added > 0 else None,
        "memory_growth_bytes": peaks[3] - peaks[2],
        "short_memory_growth_bytes": peaks[2] - peaks[1],
        "mla_cache_bytes": LONG * config.num_mla_layers * config.mla.cache_width * 2,
    }


def compare_pages(engines: Mapping[str, Engine], model: Path, cache: Path) -> dict[str, Any]:
    """Times a server for each kind of page in `PAGES`, in turns."""
    config = cache_config(read_json(model / "config.json"))
    contenders, page_bytes = {}, {}
    for name, engine in engines.items():
        dtype = PAGES[name].dtype
        prompt, _ = _restore(engine, LONG, model, cache, dtype)
        contenders[name] = partial(_step_seconds, engine, prompt)
        page_bytes[name] = LONG * config.num_mla_layers * config.mla.cache_width * dtype.itemsize
    rounds = Rounds(contenders, _ROUNDS)
    return {
        "step_seconds": {name: median(seconds) for name, seconds in rounds.samples.items()},
        "fp8_time_ratio": rounds.ratios("fp8")["bf16"],
        "mla_cache_bytes": page_bytes,
    }


def _restore(
    engine: Engine, length: int, model: Path, cache: Path, pages: torch.dtype = torch.bfloat16
) -> tuple[list[int], int]:
    """Returns a prompt that the server now holds, and the most memory that it took meanwhile."""
    prompt = engine.prompt(length)
    _plant(prompt[:-_PREFILLED], model, cache, pages)
    with engine.sampling_memory() as samples:
        restored = engine.generate(prompt, 2).cached_tokens
    if restored != length - _PREFILLED:
        raise K3Error(f"The server restored {restored} of {length - _PREFILLED} tokens.")
    return prompt[: restored + 1], max(samples)


def _step_seconds(engine: Engine, prompt: list[int]) -> float:
    arrivals = engine.generate(prompt, _STEPS_A_ROUND + 1).arrivals
    return median(later - earlier for earlier, later in pairwise(arrivals))


def _plant(prompt: list[int], model: Path, folder: Path, pages: torch.dtype) -> None:
    page_dtype = str(pages).removeprefix("torch.")
    identity, layout = describe_checkpoint(model, folder, "bfloat16", page_dtype=page_dtype)
    rows, state, history = (torch.randn(array.shape) for array in (*layout.page, *layout.snapshot))
    count = len(layout.kda_layers)
    page = {"rows": [rows.to(pages)] * (layout.num_layers - count)}
    snapshot = {"state": [state / 8] * count, "history": [history.bfloat16()] * count}
    cache = TieredCache.open(CacheSettings(folder), identity, layout, logging.getLogger("k3"))
    with closing(cache):
        cache.attach(range(layout.num_layers), 0, 1, page, snapshot)
        cache.save(chain := cache.keys(extend_page_hashes([], prompt)), PageViews(lambda _: page))
        cache.save(chain, snapshot=snapshot, may_wait=True)
