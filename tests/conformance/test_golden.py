"""Both fixtures give their golden output however the host schedules them."""

import pytest

from tests.checkpoints import TINY, WIDE, golden
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_golden, assert_right, reference_logprobs, tokens

LENGTH = 16


def _cases(fixture):
    return fixture, golden(fixture), [case.prompt for case in golden(fixture)]


@pytest.fixture(scope="class", params=[TINY, WIDE], ids=lambda path: path.name)
def cases(request):
    return _cases(request.param)


@pytest.mark.exhaustive_with(cases=TINY)
class TestWithDefaults:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, host, cases):
        with Engine(host, cases[0]) as engine:
            engine.assert_served_by_plugin()
            yield engine

    def test_alone(self, engine, cases):
        folder, goldens, prompts = cases
        answers = []
        for prompt in prompts:
            engine.forget()
            answers += engine.generate([prompt], LENGTH)
        assert_golden(goldens, answers)
        assert_right(folder, prompts, answers)
        assert "calls in C++ and 0 in Python" in engine.log

    def test_batched(self, engine, cases):
        _, goldens, prompts = cases
        engine.forget()
        assert_golden(goldens, engine.generate(prompts, LENGTH))

    def test_m1_after_a_prefix_hit_among_nan(self, engine, cases):
        _, goldens, prompts = cases
        unit = engine.call("geometry")["hit_unit"]
        for case, prompt in zip(goldens, prompts, strict=True):
            engine.forget()
            (cold,), (warm,) = (engine.generate([prompt], LENGTH) for _ in range(2))
            assert (cold.cached, warm.cached) == (0, (len(prompt) - 1) // unit * unit)
            assert_golden([case, case], [cold, warm])

    def test_prompt_logprobs(self, engine, cases):
        prompt = tokens(70, seed=1)
        expected = reference_logprobs(cases[0], prompt)[range(69), prompt[1:]].tolist()
        assert engine.call("prompt_logprobs", prompt=prompt) == pytest.approx(expected, abs=1e-3)


class TestCramped:
    @pytest.fixture(
        scope="class",
        params=[TINY, pytest.param(WIDE, marks=pytest.mark.exhaustive)],
        ids=lambda path: path.name,
    )
    @classmethod
    def cases(cls, request):
        return _cases(request.param)

    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, host, cases):
        with Engine(host, cases[0], chunk=64, cramped=True) as engine:
            engine.assert_served_by_plugin()
            yield engine

    def test_chunked(self, engine, cases):
        _, goldens, prompts = cases
        engine.forget()
        assert_golden(goldens, engine.generate(prompts, LENGTH))

    def test_preempted(self, engine, cases):
        _, goldens, prompts = cases
        engine.forget()
        assert_golden(goldens, engine.generate_with_preemption(prompts, LENGTH))

    @pytest.mark.exhaustive
    def test_preempted_for_want_of_memory(self, engine, cases):
        engine.forget()
        before = engine.call("preemptions")
        prompts = [tokens(100 + 3 * seed, seed) for seed in range(4)]
        answers = engine.generate(prompts, 170)
        assert engine.call("preemptions") > before
        assert_right(cases[0], prompts, answers)
