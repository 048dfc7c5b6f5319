"""The CPU's n-gram drafter, against a search that tries every match."""

import random

import numpy as np
import pytest

from k3_vllm.cpu.ngram import continuation

pytestmark = pytest.mark.vllm


def searched(tokens, shortest, longest, count):
    for size in range(longest, shortest - 1, -1):
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == tokens[-size:]:
                return tokens[end : end + count]
    return []


def test_the_longest_match_wins_and_then_the_latest():
    rng, found = random.Random(0), 0
    for _ in range(2000):
        tokens = rng.choices(range(3), k=rng.randint(1, 24))
        limits = *sorted(rng.choices(range(1, 6), k=2)), rng.randint(1, 4)
        draft = continuation(np.array(tokens), *limits)
        assert draft == searched(tokens, *limits)
        found += bool(draft)
    assert 500 < found < 1500
