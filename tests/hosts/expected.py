"""What an answer must be: the golden output, or a cold, solo, unchunked run with no host."""

import random
from functools import partial

import pytest
import torch

from k3_plugin.serving.standalone import Caches, extend
from tests.hosts.ties import allowing_ties, reference_model

TOLERANCE = 1e-3
BF16_STATE_TOLERANCE = 0.02


def tokens(count, seed):
    """A prompt. Prompts with different seeds differ from their first token."""
    return [seed % 290, *random.Random(seed).choices(range(290), k=count - 1)]


def reference_logprobs(folder, sequence, numerics=None):
    caches = Caches(reference_model(folder), max_length=len(sequence), numerics=numerics)
    return extend(caches, {0: sequence})[0].log_softmax(-1)


def assert_right(folder, prompts, answers):
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(answer, partial(reference_logprobs, folder, prompt + answer.tokens[:-1]))


def assert_right_but_for_rounding(folder, numerics, prompts, answers):
    """For fp8 pages and a bf16 state, where a last bit may change a rounding and then an expert.

    So a few tokens may be off. The reference rounds its pages as a host does. It runs in one step,
    and so never rounds its state: a host that does must differ from it, but only a little.
    """
    for prompt, answer in zip(prompts, answers, strict=True):
        logprobs = reference_logprobs(folder, prompt + answer.tokens[:-1], numerics)
        logprobs, theirs = logprobs[-len(answer.tokens) :], torch.tensor(answer.logprobs)
        chosen = logprobs[range(len(logprobs)), answer.tokens]
        errors = (chosen - theirs).abs().maximum(logprobs.amax(-1) - chosen)
        assert errors.quantile(0.75) < (
            BF16_STATE_TOLERANCE if numerics.bf16_state else TOLERANCE / 2
        )
        assert errors.max() < 1
        assert errors.median() > TOLERANCE / 10 or not numerics.bf16_state


def assert_greedy(answer, reference):
    """`reference()` gives log-probabilities whose last rows are those of the answer's tokens."""

    def check():
        logprobs = reference()[-len(answer.tokens) :]
        chosen = logprobs[range(len(logprobs)), answer.tokens].tolist()
        assert answer.logprobs == pytest.approx(chosen, abs=TOLERANCE)
        assert chosen == pytest.approx(logprobs.amax(-1).tolist(), abs=TOLERANCE)

    allowing_ties(check)


def assert_golden(cases, answers):
    for case, answer in zip(cases, answers, strict=True):
        assert answer.tokens[: len(case.tokens)] == case.tokens
        assert answer.logprobs[: len(case.logprobs)] == pytest.approx(case.logprobs, abs=TOLERANCE)
