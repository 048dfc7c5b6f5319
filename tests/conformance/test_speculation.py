"""Speculative decoding changes no output, whichever drafts the host accepts."""

import math
import re
from collections import Counter
from functools import partial
from typing import NamedTuple

import pytest

from demo import MODEL
from tests.checkpoints import TINY, WIDE, golden
from tests.hosts.chat import ChatServer, user
from tests.hosts.drafts import ALL, NO_DRAFT, NONE, SOME, script
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_golden, assert_right, reference_logprobs, tokens

DRAFTS, STEPS = 4, 16


class Counts(NamedTuple):
    accepted: int
    rejected: int


def scripted(engine, scripts, ask):
    """Calls `ask` while the drafts come from `scripts`. Adds what the host's counters gained."""
    engine.call("script_drafts", scripts=scripts)
    before = engine.call("draft_counts")
    answers = ask()
    gained = (now - then for now, then in zip(engine.call("draft_counts"), before, strict=True))
    return answers, Counts(*gained)


def golden_scripts(cases, *patterns):
    return [
        script(case.prompt, case.tokens, **patterns[index % len(patterns)])
        for index, case in enumerate(cases)
    ]


class TestDeterministic:
    @pytest.fixture(
        scope="class",
        params=[WIDE, pytest.param(TINY, marks=pytest.mark.exhaustive)],
        ids=lambda path: path.name,
    )
    @classmethod
    def engine(cls, host, request):
        env = {"VLLM_BATCH_INVARIANT": "1"} if host == "vllm" else {}
        extra = {"enable_deterministic_inference": True} if host == "sglang" else {}
        with Engine(host, request.param, env, drafts=DRAFTS, chunk=192, extra=extra) as engine:
            engine.assert_served_by_plugin()
            yield engine

    @pytest.fixture(scope="class")
    @classmethod
    def undrafted(cls, engine):
        prompts = [case.prompt for case in golden(engine.folder)]
        return scripted(engine, [], lambda: engine.generate(prompts, STEPS))[0]

    @pytest.mark.parametrize("pattern", [ALL, NONE, SOME], ids=["all", "none", "some"])
    def test_alone(self, engine, undrafted, pattern):
        cases = golden(engine.folder)
        engine.forget()
        answers, counts = scripted(
            engine,
            golden_scripts(cases, pattern),
            lambda: [engine.generate([case.prompt], STEPS)[0] for case in cases],
        )
        assert_golden(cases, answers)
        assert [answer[:2] for answer in answers] == [answer[:2] for answer in undrafted]
        assert bool(counts.accepted) == (pattern is not NONE)
        assert counts.rejected or pattern is ALL
        # A case's first token comes from its prefill, and some cases have no other.
        least = sum(min(8, len(case.tokens) - 1) for case in cases)
        assert counts.accepted >= least or pattern is not ALL

    @pytest.mark.parametrize("method", ["generate", "generate_with_preemption"])
    def test_in_a_mixed_batch_and_after_a_hit(self, engine, method):
        cases = golden(engine.folder)
        prompts, scripts = (
            [c.prompt for c in cases],
            golden_scripts(cases, SOME, NO_DRAFT, ALL, NONE),
        )
        engine.forget()
        # vLLM preempts by emptying its prefix cache, so a plain round fills that again.
        for name in (method, "generate", method):
            ask = partial(getattr(engine, name), prompts, STEPS)
            answers, counts = scripted(engine, scripts, ask)
            assert_golden(cases, answers)
            assert all(counts)
        assert max(answer.cached for answer in answers) >= 64

    def test_a_snapshot_at_a_boundary_holds_no_rejected_token(self, engine):
        """A step meets the boundary at each offset, and its first wrong token lies at each too."""
        boundary = math.lcm(128, engine.call("geometry")["block"])
        prompts = [tokens(boundary - 2 - seed % 5, seed) for seed in range(15)]
        engine.forget()
        plain, counts = scripted(engine, [], lambda: engine.generate(prompts, 12))
        assert not counts.accepted
        scripts = [
            script(prompt, answer.tokens, wrong=[(2, 4, 6)[seed // 5]])
            for seed, (prompt, answer) in enumerate(zip(prompts, plain, strict=True))
        ]
        engine.forget()
        answers, counts = scripted(engine, scripts, lambda: engine.generate(prompts, 12))
        assert all(counts)
        assert answers == plain

        next_turns = [[*truth[: boundary + 1], 5, 6] for truth, _ in scripts]
        answers = engine.generate(next_turns, 2)
        assert {answer.cached for answer in answers} == {boundary}
        engine.forget()
        cold = engine.generate(next_turns, 2)
        assert [answer[:2] for answer in answers] == [answer[:2] for answer in cold]
        assert_right(engine.folder, next_turns[::7], answers[::7])

    def test_the_hosts_own_ngrams(self, engine):
        """Two favoured tokens make the reply repeat itself, though not always."""
        prompts, bias = [tokens(9, seed) for seed in range(4)], {"5": 50.0, "6": 50.0}
        engine.forget()
        plain, _ = scripted(engine, [], lambda: engine.generate(prompts, 40, logit_bias=bias))
        answers, counts = scripted(
            engine, None, lambda: engine.generate(prompts, 40, logit_bias=bias)
        )
        assert all(counts)
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain]

    def test_penalties_count_the_drafts_before_them(self, engine):
        prompts = [tokens(9, seed) for seed in range(2)]
        sampling = {"logit_bias": {"5": 9.0, "6": 9.0, "7": 9.0}, "frequency_penalty": 1.5}
        plain, _ = scripted(engine, [], lambda: engine.generate(prompts, 20, **sampling))
        scripts = [script(p, a.tokens, **SOME) for p, a in zip(prompts, plain, strict=True)]
        answers, counts = scripted(
            engine, scripts, lambda: engine.generate(prompts, 20, **sampling)
        )
        assert all(counts)
        assert [answer.tokens for answer in answers] == [answer.tokens for answer in plain]

    def test_samples_have_the_models_distribution(self, engine):
        """Compares the second and third tokens, where the likeliest path is always drafted."""
        prompt, draws = tokens(2, seed=3), 300

        def choices(*reply):
            best = reference_logprobs(engine.folder, [*prompt, *reply])[-1].topk(2)
            return zip(best.indices.tolist(), best.values.softmax(0).tolist(), strict=True)

        expected = {
            (a, b, c): p * q * r
            for a, p in choices()
            for b, q in choices(a)
            for c, r in choices(a, b)
        }
        likeliest = {path[0]: path for path in sorted(expected, key=expected.get)}
        scripts = [script(prompt, [*path, 0]) for path in likeliest.values()]
        replies, counts = scripted(
            engine,
            scripts,
            lambda: engine.call("sample", prompt=prompt, max_tokens=4, top_k=2, draws=draws),
        )
        assert min(counts) > draws / 8
        seen = Counter(tuple(reply[:3]) for reply in replies)
        assert seen.keys() <= expected.keys()
        chi_square = sum(
            (seen[path] - draws * p) ** 2 / (draws * p) for path, p in expected.items()
        )
        assert chi_square < 24.3  # exceeded once in a thousand, with seven degrees of freedom


@pytest.mark.exhaustive_with(host="sglang")
def test_a_grammar_holds_at_every_draft_position(host, tmp_path):
    """The prompt offers drafts that the schema forbids half way through."""
    pattern = "(red (fox|hen), ){8}done"
    grammar = {"structured_outputs": {"regex": pattern}} if host == "vllm" else {"regex": pattern}
    question = user("red fox, red fox, red cat, red hen, red owl, red fox, red dog, done")
    with ChatServer(host, MODEL, tmp_path, drafts=DRAFTS) as server:
        reply = server.chat(question, thinking=False, extra_body=grammar)
        assert re.fullmatch(pattern, reply.content)
        assert server.api.accepted_drafts() > 0
