"""The tiered cache under SGLang's options, with our model."""

import pytest

from demo import DRAFT, MODEL
from k3_plugin.hosts.launch import free_port
from tests import dspark
from tests.cache.servers import wait_for
from tests.checkpoints import TINY
from tests.conformance.test_dspark import ask_and_check_drafts, questions
from tests.hosts.expected import assert_right, tokens
from tests.hosts.server import Server
from tests.sglang.cached_engine import CachedEngine

pytestmark = pytest.mark.sglang


@pytest.mark.exhaustive
@pytest.mark.parametrize("drafts", [0, 4])
def test_a_long_reply_is_kept_over_a_restart(tmp_path, drafts):
    prompt = tokens(200, 1)
    with CachedEngine(TINY, tmp_path, drafts=drafts) as engine:
        reply = engine.ask(prompt, 300).tokens
    turns = [prompt + reply + tokens(30, 2), prompt + tokens(30, 2)]
    with CachedEngine(TINY, tmp_path) as engine:
        answers = [engine.ask(turn, 4) for turn in turns]
    assert [answer.cached for answer in answers] == [448, 192]
    assert_right(TINY, turns, answers)


def drafting(cache, **options):
    engine = CachedEngine(MODEL, cache, dspark=str(DRAFT), **options)
    engine.draft_config, engine.mixed = dspark.CONFIG, True
    return engine


def test_a_draft_proposes_the_same_tokens_after_a_restore(tmp_path):
    prompt = questions(0)[0]
    with drafting(tmp_path) as engine:
        turn = prompt + engine.ask(prompt, 40).tokens + prompt[-40:]
        (answer,) = ask_and_check_drafts(engine, [turn], "ask_each")
    assert answer.cached == 256 > len(prompt)


@pytest.mark.exhaustive
def test_a_drafts_pages_cross_layouts_and_never_mix_with_plain_ones(tmp_path):
    prompt = questions(0)[0]
    with CachedEngine(MODEL, tmp_path) as plain:
        plain.ask(prompt, 1)
    with drafting(tmp_path, tp=2) as engine:
        assert engine.ask(prompt, 1).cached == 0
    with drafting(tmp_path) as engine:
        (answer,) = ask_and_check_drafts(engine, [prompt], "ask_each")
    assert answer.cached == 192


@pytest.mark.exhaustive
def test_two_machines_need_no_remote_tier(tmp_path):
    cluster = ["--nnodes", 2, "--dist-init-addr", f"127.0.0.1:{free_port()}", "--node-rank"]
    prompt, answers = tokens(200, 1), []

    def machine(rank):
        env = {"K3_CACHE_DIR": str(tmp_path / f"machine {rank}"), "K3_CACHE_RAM": "0"}
        env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = (tmp_path / "ranks").as_uri()
        return Server("sglang", TINY, env, [*cluster, rank], tp=2)

    def cached():
        head.api.evict()
        answers.append(head.api.complete(prompt, 4))
        return answers[-1].cached

    with machine(0) as head, machine(1):
        head.wait_until_ready()
        wait_for(lambda: cached() == 192, "a hit", 120)
        for record in (tmp_path / "machine 1").rglob("*.k3c"):
            record.write_bytes(bytes(record.stat().st_size))
        assert cached() == 0
    assert_right(TINY, [prompt] * len(answers), answers)
