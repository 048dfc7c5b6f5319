"""Every pair of layout options gives the golden output, or is refused by name.

To add an option, add a field to `Layout` and its values to `VALUES`. The first test then names the
pairs that `TABLE` lacks. Each layout is asked for one prompt at a time, and then for all at once.
With fp8 pages or a bf16 state there is no golden output, so the reference runs with no host.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations, product
from typing import NamedTuple

import pytest
import torch

from k3_plugin.serving.numerics import Numerics
from tests import checkpoints
from tests.cache.servers import wait_for
from tests.checkpoints import TINY, WIDE, golden
from tests.hosts.drafts import half_right_drafts
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_golden, assert_right_but_for_rounding
from tests.hosts.server import Server
from tests.hosts.tiered import TieredServer

STEPS = 16
ON, OFF = True, False


class Layout(NamedTuple):
    pp: int
    split: str  # over two ranks: "tp" splits each expert, and "ep" gives each rank its own
    dp: int
    overlap: bool  # vLLM's async scheduling, SGLang's overlap scheduling
    chunk: int | None
    prefix_cache: bool
    tiered_cache: bool
    deterministic: bool
    speculation: bool = OFF
    fp8_pages: bool = OFF
    bf16_state: bool = OFF

    def __str__(self):
        named = (name if v is ON else f"{name}={v}" for name, v in self._asdict().items() if v)
        return ",".join(named)


SWITCH = (ON, OFF)
VALUES = Layout((1, 2, 3, 4), ("", "tp", "ep"), (1, 2), SWITCH, (None, 64), *[SWITCH] * 6)

# fmt: off
#          pp split dp overlap chunk prefix tiered deterministic speculation fp8 bf16
QUICK = [
    Layout(1, "ep", 1, OFF, None, ON,  OFF, ON,  ON),
    Layout(1, "",   2, ON,  None, ON,  ON,  ON),
    Layout(3, "",   1, OFF, None, ON,  OFF, OFF),
    Layout(4, "",   1, ON,  64,   ON,  ON,  OFF),
    Layout(1, "",   1, ON,  None, OFF, ON,  OFF),
    Layout(1, "",   1, OFF, 64,   ON,  ON,  OFF, ON,  ON,  ON),
]
TABLE = [
    *QUICK,
    Layout(1, "tp", 1, ON,  64,   ON,  ON,  OFF),
    Layout(1, "tp", 2, OFF, 64,   OFF, OFF, OFF),
    Layout(1, "ep", 2, OFF, None, ON,  OFF, OFF),
    Layout(2, "",   2, OFF, 64,   OFF, OFF, ON),
    Layout(2, "tp", 1, OFF, None, ON,  OFF, OFF),
    Layout(2, "ep", 1, ON,  64,   ON,  ON,  OFF),
    Layout(3, "",   2, OFF, None, ON,  ON,  OFF),
    Layout(3, "tp", 1, ON,  64,   OFF, OFF, ON),
    Layout(3, "ep", 1, OFF, 64,   ON,  ON,  ON),
    Layout(4, "",   2, OFF, None, ON,  OFF, OFF),
    Layout(4, "tp", 1, OFF, None, ON,  ON,  ON),
    Layout(4, "ep", 1, ON,  None, OFF, OFF, OFF),
    Layout(1, "tp", 1, OFF, 64,   ON,  ON,  OFF, ON),
    Layout(1, "",   2, OFF, 64,   OFF, OFF, OFF, ON),
    Layout(1, "",   1, ON,  None, ON,  OFF, OFF, ON),
    *(Layout(pp, "", 1, OFF, None, ON, OFF, OFF, ON) for pp in (2, 3, 4)),
    Layout(1, "ep", 1, OFF, None, ON,  ON,  ON,  ON,  ON,  OFF),
    Layout(1, "ep", 1, OFF, 64,   ON,  ON,  OFF, OFF, OFF, ON),
    Layout(1, "",   1, OFF, None, ON,  OFF, ON,  OFF, OFF, ON),
    Layout(2, "tp", 1, ON,  None, ON,  ON,  OFF, OFF, ON,  ON),
    Layout(3, "",   2, OFF, 64,   OFF, OFF, OFF, OFF, ON,  ON),
    Layout(4, "",   1, OFF, None, ON,  OFF, OFF, OFF, ON,  ON),
]
# fmt: on
REPLICAS, THREE_STAGES, FOUR_STAGES = QUICK[1:4]

# For each pair that a host refuses, the words that its error must hold.
REFUSED = {
    "vllm": {
        (("prefix_cache", OFF), ("tiered_cache", ON)): "--no-enable-prefix-caching",
        (("split", "ep"), ("dp", 2)): "--enable-expert-parallel with --data-parallel-size",
        (("overlap", ON), ("speculation", ON)): "--speculative-config with --async-scheduling",
        (("deterministic", ON), ("bf16_state", ON)): "deterministic mode .* bf16 KDA state",
        **{(("pp", pp), ("speculation", ON)): "with --pipeline-parallel-size" for pp in (2, 3, 4)},
    },
    "sglang": {
        (("prefix_cache", OFF), ("tiered_cache", ON)): "--disable-radix-cache",
        (("deterministic", ON), ("bf16_state", ON)): "deterministic mode .* bf16 KDA state",
        **{(("pp", pp), ("speculation", ON)): "with --pp-size" for pp in (2, 3, 4)},
    },
}


def pairs(layout):
    return set(combinations(layout._asdict().items(), 2))


def test_the_table_covers_every_pair(host):
    refused, covered = REFUSED[host].keys(), set()
    for layout in TABLE:
        covered |= pairs(layout) & refused or pairs(layout)  # a refused row proves nothing else
    assert set().union(*(pairs(Layout(*values)) for values in product(*VALUES))) - covered == set()


@pytest.mark.parametrize(
    "layout",
    [pytest.param(row, marks=[] if row in QUICK else pytest.mark.exhaustive) for row in TABLE],
    ids=str,
)
@pytest.mark.exhaustive_with(host="vllm", layout=THREE_STAGES)
@pytest.mark.exhaustive_with(host="sglang", layout=FOUR_STAGES)
@pytest.mark.exhaustive_with(host="sglang", layout=REPLICAS)
def test_golden_or_refused(host, tmp_path, layout):
    # The wide fixture has stages with only KDA layers, and stages with only MLA. In the tiny
    # one's nine layers, a rounded state soon changes an expert, even with no host.
    fixture = TINY if layout.split and layout.pp > 1 and not layout.bf16_state else WIDE
    folder = _with_nan_padding(fixture, tmp_path / "model")
    env, options = _settings(host, layout, tmp_path / "cache")
    if refused := pairs(layout) & REFUSED[host].keys():
        with Server(host, folder, env, **options) as server:
            assert server.wait(600) != 0
            assert re.search(f"K3Error: .*{REFUSED[host][refused.pop()]}", server.log)
    elif layout.dp > 1:  # vLLM runs replicas only in its server
        with TieredServer(host, folder, tmp_path / "cache", env, **options) as server:
            _check_answers(Replicas(server), layout, fixture)
    else:
        with Engine(host, folder, env, **options) as engine:
            engine.assert_served_by_plugin()
            _check_ranks(engine.call("ranks"), layout, checkpoints.read_config(fixture))
            with half_right_drafts(engine, golden(fixture) if layout.speculation else []):
                _check_answers(engine, layout, fixture)


class Replicas:
    """A server with an `Engine`'s methods."""

    def __init__(self, server):
        self.forget, self.log, self._api = server.api.evict, server.log, server.api

    def generate(self, prompts, max_tokens):
        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(lambda p: self._api.complete(p, max_tokens), prompts))


def _with_nan_padding(fixture, folder):
    config, tensors = checkpoints.read_config(fixture), checkpoints.read_tensors(fixture)
    heads = config["text_config"]["linear_attn_config"]["num_heads"]
    for name in (name for name in tensors if name.endswith("A_log")):
        tensors[name][heads:] = torch.nan  # M7
    return checkpoints.write(folder, config, tensors)


def _settings(host, layout, cache):
    env = {"K3_CACHE_DIR": str(cache) if layout.tiered_cache else ""}
    if host == "vllm":
        env["VLLM_BATCH_INVARIANT"] = str(int(layout.deterministic))
        extra = {"data_parallel_size": layout.dp, "async_scheduling": layout.overlap}
        extra["enable_prefix_caching"] = layout.prefix_cache
    else:
        extra = {"dp_size": layout.dp, "disable_overlap_schedule": not layout.overlap}
        extra["disable_radix_cache"] = not layout.prefix_cache
        extra["enable_deterministic_inference"] = layout.deterministic
        extra = {name: value for name, value in extra.items() if value}
        if layout.dp > 1:  # each replica's ranks need a meeting place of their own
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = None
    if layout.fp8_pages:
        extra["kv_cache_dtype"] = "fp8" if host == "vllm" else "fp8_e4m3"
    if layout.bf16_state:
        extra["mamba_ssm_cache_dtype" if host == "vllm" else "mamba_ssm_dtype"] = "bfloat16"
    ranks = {"tp": 2 if layout.split else 1, "ep": layout.split == "ep", "pp": layout.pp}
    return env, {"chunk": layout.chunk, "drafts": 4 * layout.speculation, "extra": extra, **ranks}


def _check_ranks(ranks, layout, config):
    tp = 2 if layout.split else 1
    splits = [(rank["tensor_ranks"], rank["expert_groups"]) for rank in ranks]
    assert splits == [(tp, tp if layout.split == "ep" else 1)] * (tp * layout.pp)
    held = sorted(layer for rank in ranks for layer in rank["layers"])
    assert held == sorted(list(range(config["text_config"]["num_hidden_layers"])) * tp)
    width = config["text_config"]["kv_lora_rank"] + config["text_config"]["qk_rope_head_dim"]
    row_bytes = {size for rank in ranks for size in rank["row_bytes"]}
    assert row_bytes == {width * (1 if layout.fp8_pages else 4)}
    # SGLang turns overlap off when it speculates on a CPU.
    assert {rank["overlap"] for rank in ranks} <= {layout.overlap and not layout.speculation, None}


def _check_answers(engine, layout, fixture):
    cases = golden(fixture)
    numerics = Numerics(fp8_pages=layout.fp8_pages, bf16_state=layout.bf16_state)

    def check(asked, answers):
        if layout.fp8_pages or layout.bf16_state:
            assert_right_but_for_rounding(
                fixture, numerics, [case.prompt for case in asked], answers
            )
        else:
            assert_golden(asked, answers)

    assert (", deterministic" in engine.log) == layout.deterministic
    assert numerics.describe() in engine.log
    assert ("ranks exchange tensors through shared memory" in engine.log) == bool(layout.split)
    engine.forget()
    check(cases, [engine.generate([case.prompt], STEPS)[0] for case in cases])

    def most_cached(asked):
        answers = engine.generate([case.prompt for case in asked], STEPS)
        check(asked, answers)
        return max(answer.cached for answer in answers)

    def restored():
        engine.forget()
        return most_cached([max(cases, key=lambda case: len(case.prompt))]) >= 64

    if layout.tiered_cache:
        wait_for(restored, "the tiered cache's background write")
    engine.forget()
    most_cached(cases)
    if not layout.prefix_cache:
        assert most_cached(cases) == 0
    elif layout.dp == 1:
        assert most_cached(cases) >= 64
    else:  # a prompt may go to the replica that has not seen it
        wait_for(lambda: most_cached(cases) >= 64, "a hit")
