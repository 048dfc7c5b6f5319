"""What an answer must be: the golden output, or a cold, solo, unchunked run with no host."""

import random
from functools import partial

import pytest

from k3_plugin.serving.standalone import Caches, extend
from tests.hosts.ties import allowing_ties, reference_model

TOLERANCE = 1e-3


def tokens(count, seed):
    """A prompt. Prompts with different seeds differ from their first token."""
    return [seed % 290, *random.Random(seed).choices(range(290), k=count - 1)]


def reference_logprobs(folder, sequence):
    caches = Caches(reference_model(folder), max_length=len(sequence))
    return extend(caches, {0: sequence})[0].log_softmax(-1)


def assert_right(folder, prompts, answers):
    for prompt, answer in zip(prompts, answers, strict=True):
        assert_greedy(answer, partial(reference_logprobs, folder, prompt + answer.tokens[:-1]))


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
