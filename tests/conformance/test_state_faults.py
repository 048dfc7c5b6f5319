"""Faults that users of other hybrid models met, on a model whose every size is odd."""

import math
import os

import pytest
import torch

from tests import checkpoints, kimi_linear
from tests.checkpoints import ODD, PREFIX
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, tokens
from tests.hosts.process import HUB_CACHE

POISON = 499  # this token's embedding is NaN


class TestOddModel:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_engine(cls, host, tmp_path_factory):
        config = checkpoints.read_config(**ODD)
        tensors = checkpoints.random_tensors(config)
        tensors[f"{PREFIX}embed_tokens.weight"][POISON] = torch.nan
        tensors["language_model.lm_head.weight"][POISON] = 0  # so that it is never generated
        for name in [name for name in tensors if name.endswith("A_log")]:
            tensors[name] = torch.cat([tensors[name], torch.full([17], torch.nan)])  # M7
        source = checkpoints.write(tmp_path_factory.mktemp("odd"), config, tensors, shards=3)
        checkpoints.resave_as_notepad(source / "config.json")
        name = f"example/{source.name}-{os.getpid()}"
        snapshot = checkpoints.write_hub_cache(HUB_CACHE, name, source)
        with Engine(host, name) as engine:
            engine.assert_served_by_plugin()
            engine.folder = snapshot
            yield engine

    @pytest.fixture
    def engine(self, shared_engine):
        shared_engine.forget()
        return shared_engine

    @staticmethod
    def ask(engine, prompt, max_tokens=4):
        (answer,) = engine.generate([prompt], max_tokens)
        assert_right(engine.folder, [prompt], [answer])
        return answer

    def test_m3_nan_stays_in_its_request(self, engine):
        mates, successors = [tokens(n, n) for n in (1, 70)], [tokens(n, n) for n in (2, 150, 9)]
        poisoned = [*tokens(5, 0), POISON, *tokens(140, 3)]
        first, sick, last = engine.generate([mates[0], poisoned, mates[1]])
        assert all(value is None or not math.isfinite(value) for value in sick.logprobs)
        assert_right(engine.folder, mates, [first, last])
        assert_right(engine.folder, successors, engine.generate(successors))

    def test_m4_prefill_to_every_offset_then_decode(self, engine):
        prompts = [tokens(length, length) for length in range(1, 70)]
        assert_right(engine.folder, prompts, engine.generate(prompts, 3))

    def test_m9_a_snapshot_inside_a_prefill(self, engine):
        prompt = tokens(130, 1)
        self.ask(engine, prompt, 1)
        assert self.ask(engine, prompt[:128] + tokens(9, 2)).cached == 128

    def test_h1_a_shared_prefix_hits_by_the_third_request(self, engine):
        unit = engine.call("geometry")["hit_unit"]
        for length in (100, 300):
            prefix = tokens(length, length)
            answers = [self.ask(engine, prefix + tokens(150, seed)) for seed in range(3)]
            assert answers[2].cached == length // unit * unit

    @pytest.mark.parametrize("blocks", [1, 2])
    @pytest.mark.parametrize("over", [-1, 0, 1])
    def test_h2_one_more_token_keeps_the_prefix(self, engine, blocks, over):
        block, unit = engine.call("geometry").values()
        prompt = tokens(blocks * block + over, 5)
        self.ask(engine, prompt, 1)
        for more in (1, 40):
            assert (
                self.ask(engine, prompt + tokens(more, 6)).cached
                >= (len(prompt) - 1) // unit * unit
            )

    def test_the_next_turn_hits_what_the_last_one_cached(self, engine):
        block, unit = engine.call("geometry").values()
        prompt = tokens(2 * block - 5, 7)
        reply = self.ask(engine, prompt, 20).tokens
        assert self.ask(engine, prompt + reply + tokens(9, 8)).cached >= len(prompt) // unit * unit


@pytest.mark.exhaustive_with(host="sglang")
def test_h3_a_600_token_prompt_hits_at_real_widths(host, tmp_path):
    """The state and the latent have K3's sizes, which are what set the host's block size."""
    config = checkpoints.read_config(checkpoints.WIDE, num_hidden_layers=2, hidden_size=32)
    config["text_config"]["linear_attn_config"].update(
        num_heads=96, kda_layers=[1], full_attn_layers=[2]
    )
    folder, prompt = checkpoints.write(tmp_path, config), tokens(600, 1)
    with Engine(host, folder) as engine:
        (cold,), (warm,) = (engine.generate([prompt]) for _ in range(2))
        forks = [engine.generate([prompt[:200] + tokens(30, seed)], 1)[0] for seed in (2, 3)]
    assert forks[1].cached == 192  # H1 holds inside such a block too
    assert cold.cached == 0
    assert warm.cached >= 576
    assert warm.tokens == cold.tokens
    assert_right(folder, [prompt], [warm])


def test_m2_and_kimi_linear_through_one_state_slot(host, tmp_path):
    theirs = kimi_linear.save_random_model(tmp_path)
    with Engine(host, tmp_path, one_slot=True) as engine:
        engine.assert_served_by_plugin()
        engine.forget()
        for prompt in (tokens(200, 1), [17], [17]):
            (answer,) = engine.generate([prompt])
            logits = kimi_linear.logits(theirs, prompt + answer.tokens[:-1])[len(prompt) - 1 :]
            best = logits.log_softmax(-1).max(-1)
            assert answer.tokens == best.indices.tolist()
            assert answer.logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
