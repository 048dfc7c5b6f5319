"""vLLM's sampling options, which on a CPU run through our stand-ins for its compiled ops."""

import pytest
import torch

from tests.checkpoints import TINY
from tests.hosts.engine import Engine
from tests.hosts.expected import reference_logprobs, tokens

pytestmark = pytest.mark.vllm
PROMPT = tokens(20, seed=1)


@pytest.fixture(scope="module")
def engine():
    # As users start it: in a process of its own, and with the variable that hides GPUs.
    env = {
        "VLLM_ENABLE_V1_MULTIPROCESSING": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "3",
    }
    with Engine("vllm", TINY, env | {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}) as engine:
        yield engine


@pytest.fixture(scope="module")
def next_logprobs():
    return reference_logprobs(TINY, PROMPT)[-1]


def test_our_backends_serve_and_the_threads_are_kept(engine):
    (rank,) = engine.call("ranks")
    assert rank["backends"] == ["K3_PLUGIN_KDA", "K3_PLUGIN_MLA"]
    assert rank["threads"] == 3


def test_temperature_and_top_k_give_the_right_distribution(engine, next_logprobs):
    draws = [
        answer.tokens[0] for answer in engine.generate([PROMPT] * 400, 1, temperature=0.4, top_k=4)
    ]
    best = next_logprobs.topk(4)
    counts = torch.tensor([draws.count(token) for token in best.indices.tolist()])
    expected = (best.values / 0.4).softmax(0) * len(draws)
    assert counts.sum() == len(draws)
    assert ((counts - expected).square() / expected).sum() < 21  # chi-squared at p = 1e-4


def test_a_seed_fixes_the_answer_whatever_the_batch(engine):
    (alone,) = engine.generate([PROMPT], 12, temperature=1.0, seed=7)
    _, among = engine.generate([tokens(9, 2), PROMPT], 12, temperature=1.0, seed=7)
    (other,) = engine.generate([PROMPT], 12, temperature=1.0, seed=7 + 2**32)
    assert alone.tokens == among.tokens != other.tokens


def test_allowed_tokens_and_bias(engine, next_logprobs):
    allowed = [3, 99, 250]
    best, *_, worst = sorted(allowed, key=lambda token: -next_logprobs[token])
    assert engine.generate([PROMPT], 1, allowed_token_ids=allowed)[0].tokens == [best]
    biased = engine.generate([PROMPT], 1, allowed_token_ids=allowed, logit_bias={worst: 50, 4: 99})
    assert biased[0].tokens == [worst]


def test_min_tokens_holds_back_a_stop_token(engine):
    (answer,) = engine.generate([PROMPT], 9, logit_bias={5: 100}, stop_token_ids=[5], min_tokens=3)
    assert answer.tokens.index(5) == 3 == len(answer.tokens) - 1


def test_a_frequency_penalty_counts_what_was_generated(engine):
    (answer,) = engine.generate([PROMPT], 12, frequency_penalty=0.7, logit_bias={8: 5})
    scores = reference_logprobs(TINY, PROMPT + answer.tokens[:-1])[len(PROMPT) - 1 :]
    scores[:, 8] += 5
    for step, token in enumerate(answer.tokens):
        scores[step + 1 :, token] -= 0.7
    assert answer.tokens.count(8) > 1
    assert answer.tokens == scores.argmax(-1).tolist()
