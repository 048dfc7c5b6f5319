"""Kimi K3.1 in the hosts, against llama.cpp's output.

Each host starts twice: as a pipeline that fills a store, and at TP=2 on the other host's store.
"""

import shutil
from functools import cache, partial
from types import SimpleNamespace

import pytest

from k3_plugin.cache.admin.explain import explain
from k3_plugin.serving.cache_identity import describe_checkpoint
from k3_plugin.serving.numerics import Numerics
from tests import k31
from tests.cache.servers import wait_for
from tests.cache.world import Node
from tests.checkpoints import TINY
from tests.hosts.drafts import half_right_drafts
from tests.hosts.engine import Engine
from tests.hosts.expected import (
    assert_golden,
    assert_greedy,
    assert_right,
    assert_right_but_for_rounding,
    reference_logprobs,
    tokens,
)
from tests.k31 import TOP_K
from tests.vision.reference import Seer

WHOLE = k31.golden()
SHORT = [k31.golden(length) for length in (1, TOP_K, TOP_K + 1, 63)]
CROSSING = tokens(TOP_K - 3, 1)  # passes top-k while it decodes
FRESH = tokens(200, 2)
PICTURED = [*tokens(61, 4), 505, *tokens(9, 5)]  # the image lies across a chunk's end
STEPS = len(WHOLE.tokens)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return k31.write(tmp_path_factory.mktemp("k31"))


def start(host, model, store, **options):
    engine = Engine(host, model, {"K3_CACHE_DIR": str(store), "K3_CACHE_RAM": "0"}, **options)
    engine.assert_served_by_plugin()
    engine.forget()
    return engine


def wait_until_stored(model, store, prompt):
    with Node(store, *describe_checkpoint(model, store, "float32")) as node:
        needed = len(prompt) // 64 * 64
        wait_for(lambda: explain(node.store, prompt).restored_tokens == needed, "a write", 60)


@pytest.fixture(scope="module")
def first_run(model, tmp_path_factory):
    @cache
    def run(host):
        store, seen = tmp_path_factory.mktemp(host), SimpleNamespace()
        with start(host, model, store, pp=2, chunk=64) as engine:
            batch = [CROSSING, WHOLE.prompt, *(case.prompt for case in SHORT)]
            seen.crossing, *seen.cold = engine.generate(batch, STEPS)
            wait_until_stored(model, store, WHOLE.prompt)
            engine.forget()
            (seen.restored,) = engine.generate([WHOLE.prompt], STEPS)

            engine.forget()
            engine.generate([FRESH], 1)
            wait_until_stored(model, store, FRESH)
            seen.store = shutil.copytree(store, tmp_path_factory.mktemp("kept") / host)
            shutil.rmtree(store / "v1" / "records")  # so that only the host's own cache can hit
            (seen.warm,) = engine.generate([FRESH + tokens(30, 3)])
            seen.pictured = engine.generate_with_images(PICTURED, [TINY / "image.png"], 1)
        return seen

    return run


def test_a_chunked_batch_then_decodes(host, model, first_run):
    seen = first_run(host)
    assert_golden([WHOLE, *SHORT], seen.cold)
    assert_right(model, [CROSSING], [seen.crossing])
    assert [answer.cached for answer in seen.cold] == [0] * 5


def test_it_is_dense_up_to_top_k_and_not_after(host, first_run):
    answer = first_run(host).crossing
    dense = reference_logprobs(TINY, CROSSING + answer.tokens[:-1])[len(CROSSING) - 1 :]
    errors = [
        abs(float(row[token]) - logprob)
        for row, token, logprob in zip(dense, answer.tokens, answer.logprobs, strict=True)
    ]
    assert max(errors[:4]) < 1e-3 < errors[4]


def test_m1_a_prefix_hit_among_poisoned_pages(host, model, first_run):
    answer = first_run(host).warm
    assert answer.cached == 192
    assert_right(model, [FRESH + tokens(30, 3)], [answer])


def test_an_image_past_top_k(host, model, first_run):
    logits = partial(Seer(model).logits, PICTURED, [TINY / "image.png"])
    assert_greedy(first_run(host).pictured, lambda: logits().log_softmax(-1))


def test_a_restore_into_poisoned_pages(host, first_run):
    answer = first_run(host).restored
    assert answer.cached == 256
    assert_golden([WHOLE], [answer])


@pytest.mark.vllm
@pytest.mark.sglang
@pytest.mark.exhaustive
def test_c2_from_the_other_hosts_pipeline_at_tp_2_with_drafts(host, model, first_run):
    writer = {"vllm": "sglang", "sglang": "vllm"}[host]
    with (
        start(host, model, first_run(writer).store, tp=2, drafts=4) as engine,
        half_right_drafts(engine, [WHOLE]),
    ):
        (answer,) = engine.generate([WHOLE.prompt], STEPS)
    assert answer.cached == 256
    assert_golden([WHOLE], [answer])


@pytest.mark.exhaustive
def test_fp8_pages_hold_the_index_keys_too(host, model):
    prompts = [CROSSING, FRESH]
    with Engine(host, model, chunk=64, extra={"kv_cache_dtype": "fp8_e4m3"}) as engine:
        engine.forget()
        answers = engine.generate(prompts, 16)
        (rank,) = engine.call("ranks")
    assert rank["row_bytes"] == [32 + 8 + 24] * 3
    assert_right_but_for_rounding(model, Numerics(fp8_pages=True), prompts, answers)
