"""Decoding at 32K tokens, against 3K.

A CPU takes most of an hour to prefill that much. So random states are put in a tiered cache under
the prompts' keys, and the server restores them: attention costs the same whatever the values.
"""

import logging
from contextlib import closing
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import torch

from k3_plugin.cache.identify import cache_config, identify
from k3_plugin.cache.keys import extend_page_hashes
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.pieces import PAGE_TOKENS
from k3_plugin.cache.saver import Saver
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.store import Store
from k3_plugin.cache.tensors import RankPart
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.cli.bench.engine import Engine
from k3_plugin.cli.bench.limits import Limits
from k3_plugin.cli.bench.rounds import Rounds
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.model.step import kda_slot_shapes

SHORT, LONG = 3072, 32768
_PREFILLED = 128  # the last tokens are computed, so that a prefill's memory counts too
# MLA adds a tenth to a step, which is less than a shared machine drifts. So turns are short.
_ROUNDS, _STEPS_A_ROUND = 60, 3


def measure(engine: Engine, model: Path, cache: Path) -> dict[str, Any]:
    config = cache_config(read_json(model / "config.json"))
    prompts, peaks = {}, []
    # The first is a warm-up. The third shows what any new request adds: its blocks of KDA state.
    for length in (SHORT, SHORT, SHORT, LONG):
        prompt = engine.prompt(length)
        _plant(prompt[:-_PREFILLED], model, config, cache)
        with engine.sampling_memory() as samples:
            restored = engine.generate(prompt, 2).cached_tokens
        if restored != length - _PREFILLED:
            raise K3Error(f"The server restored {restored} of {length - _PREFILLED} tokens.")
        prompts[length] = prompt[: restored + 1]
        peaks.append(max(samples))

    def step_seconds(prompt: list[int]) -> float:
        arrivals = engine.generate(prompt, _STEPS_A_ROUND + 1).arrivals
        return median(later - earlier for earlier, later in pairwise(arrivals))

    contenders = {str(length): partial(step_seconds, prompt) for length, prompt in prompts.items()}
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


def _plant(prompt: list[int], model: Path, config: K3Config, cache: Path) -> None:
    identity = identify(model, config, cache, "bfloat16")
    part = RankPart.of(config, range(config.num_layers), 0, 1)
    rows = torch.randn(PAGE_TOKENS, config.mla.cache_width).bfloat16()
    history, state = (torch.randn(shape) for shape in kda_slot_shapes(config))
    hashes: list[bytes] = []
    extend_page_hashes(hashes, prompt)
    with closing(Store(CacheSettings(cache), identity, Metrics(logging.getLogger("k3")))) as store:
        saver, chain = Saver(store, part), store.keys(hashes)
        saver.save_pages(chain, lambda _: [rows] * len(part.pages.layers))
        store.flush()
        saver.save_state(chain, [(history.bfloat16(), state / 8)] * len(part.state.layers))
        store.flush()
