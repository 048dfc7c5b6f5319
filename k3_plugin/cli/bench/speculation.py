"""Times a server that speculates beside one that does not.

A model with random weights accepts no draft, so the host's own switch sets how many it accepts.
Replies keep to the prompt's tokens, so that the host's n-gram drafter always has a draft to offer.
"""

import json
import math
from collections import defaultdict
from itertools import pairwise
from statistics import median
from typing import Any

from k3_plugin.cli.bench.cases import STEPS, Case
from k3_plugin.cli.bench.engine import Engine, Timeline
from k3_plugin.cli.bench.limits import Limits, expert_share_of_bytes
from k3_plugin.model.config import K3Config

DRAFTS = 4
# Three in four of the drafts that are reached are accepted, which gives 3.05 tokens a step.
_RATES = [0.75**position for position in range(1, DRAFTS + 1)]
_PROMPT = list(range(96))
_BIAS = 100.0
# K3 picks 16 of 896 experts, and they are 19% of the bytes that one token reads.
_K3_PICKED, _K3_EXPERT_BYTES = 16 / 896, 0.19


def settings(host: str) -> tuple[dict[str, str], list[str]]:
    """Returns the variables and flags that make a host speculate."""
    if host == "sglang":
        flags = ["--speculative-algorithm", "NGRAM", f"--speculative-num-draft-tokens={DRAFTS + 1}"]
        return {"SGLANG_SIMULATE_ACC_LEN": str(1 + sum(_RATES))}, flags
    config = {
        "method": "ngram",
        "num_speculative_tokens": DRAFTS,
        "prompt_lookup_min": 1,
        "rejection_sample_method": "synthetic",
        "synthetic_acceptance_rates": _RATES,
    }
    return {}, ["--speculative-config", json.dumps(config)]


def measure(plain: Engine, drafting: Engine, config: K3Config, repeats: int) -> dict[str, Any]:
    """Returns the median of each figure over the rounds. A cost is in plain steps."""
    inside, outside = (dict.fromkeys(_PROMPT, bias) for bias in (_BIAS, -_BIAS))
    for engine in (plain, drafting):
        engine.generate(_PROMPT, 2 * DRAFTS, inside)
    figures = defaultdict(list)
    for _ in range(repeats):
        verified = drafting.generate(_PROMPT, 2 * STEPS + 1, inside)
        base = plain.generate(_PROMPT, STEPS + 1, outside)
        undrafted = drafting.generate(_PROMPT, STEPS + 1, outside)
        figures["plain_step_seconds"].append(step := _step_seconds(base))
        figures["verifying_cost"].append(_step_seconds(verified) / step)
        figures["undrafted_cost"].append(_step_seconds(undrafted) / step)
        figures["speed_up"].append(_tokens_per_second(verified) / _tokens_per_second(base))
        figures["tokens_a_step"].append(2 * STEPS / (len(set(verified.arrivals)) - 1))
    result = {name: median(values) for name, values in figures.items()}

    limit = Limits.measure().tokens_per_second(config, Case(DRAFTS + 1, 0))
    result["least_verifying_cost"] = (DRAFTS + 1) / limit / result["plain_step_seconds"]
    result["k3_verifying_cost"] = cost = cost_with_k3s_experts(config, result["verifying_cost"])
    result["k3_speed_up"] = result["speed_up"] * result["verifying_cost"] / cost
    return result


def cost_with_k3s_experts(config: K3Config, measured: float) -> float:
    """Corrects a verifying step's cost, as K3's positions share fewer experts than a slice's.

    Routing is taken to be even, and each byte to cost what it costs in a plain step.
    """

    def added(picked: float, share_of_bytes: float) -> float:
        return share_of_bytes * ((1 - math.pow(1 - picked, DRAFTS + 1)) / picked - 1)

    if moe := config.moe:
        measured -= added(moe.routing.top_k / moe.experts, expert_share_of_bytes(config))
    return measured + added(_K3_PICKED, _K3_EXPERT_BYTES)


def _step_seconds(timeline: Timeline) -> float:
    return median(later - earlier for earlier, later in pairwise(sorted(set(timeline.arrivals))))


def _tokens_per_second(timeline: Timeline) -> float:
    return (len(timeline.arrivals) - 1) / (timeline.arrivals[-1] - timeline.arrivals[0])
