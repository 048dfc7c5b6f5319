"""The tiered cache under vLLM's own K3 class, which is the one that serves on a GPU."""

from functools import partial

import pytest

from tests.hosts.engine import Engine
from tests.hosts.expected import reference_logprobs, tokens
from tests.vllm import own_k3
from tests.vllm.stored import wait_until_stored

pytestmark = pytest.mark.vllm
exhaustive = pytest.mark.exhaustive
NGRAM = {"drafts": 3}
ROUNDED = {"kv_cache_dtype": "fp8", "mamba_ssm_cache_dtype": "bfloat16"}
FP8_QUERIES = {"attention_config": {"use_prefill_query_quantization": True}}
REPEATING = {"allowed_token_ids": [5, 6]}  # so that n-gram drafts are accepted, and not always


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return own_k3.write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def ours(model, tmp_path):
    return partial(Engine, "vllm", model, {"K3_CACHE_DIR": str(tmp_path / "cache")})


@pytest.fixture
def theirs(model, tmp_path):
    env = own_k3.environment(tmp_path) | {"K3_CACHE_DIR": str(tmp_path / "cache")}

    def start(extra=(), **options):
        engine = Engine("vllm", model, env, extra=own_k3.OPTIONS | dict(extra), **options)
        assert "vLLM's own model and kernels serve" in engine.log
        return engine

    return start


def ask(engine, prompt, max_tokens=2, tolerance=1e-4, **sampling):
    """Checks the answer's log-probabilities against a cold run with no host."""
    (answer,) = engine.generate([prompt], max_tokens, **sampling)
    right = reference_logprobs(engine.folder, prompt + answer.tokens[:-1])[-max_tokens:]
    expected = right[range(max_tokens), answer.tokens].tolist()
    assert answer.logprobs == pytest.approx(expected, abs=tolerance)
    return answer


@exhaustive
def test_each_class_reads_what_the_other_wrote_with_speculation(ours, theirs, tmp_path):
    from_ours, from_theirs = tokens(121, 1), tokens(70, 2)
    with ours() as plugin, theirs(**NGRAM) as engine:
        ask(plugin, from_ours)
        wait_until_stored(plugin.folder, tmp_path / "cache", from_ours)
        engine.forget()
        reply = ask(engine, from_ours, 11, **REPEATING)
        assert reply.cached == 64
        assert engine.call("draft_counts")[0] >= 3
        assert ask(engine, from_theirs, 1).cached == 0
        engine.finish()
        plugin.forget()
        assert ask(plugin, from_theirs).cached == 64
        assert ask(plugin, from_ours + reply.tokens + tokens(3, 3)).cached == 128


@exhaustive
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [
        ({}, 1e-4),
        ({"extra": ROUNDED | FP8_QUERIES}, 0.03),
        ({**NGRAM, "extra": {"async_scheduling": False}}, 1e-4),
        ({**NGRAM, "extra": {"use_replayssm": True}}, 1e-4),
        ({"tp": 2, "extra": {"decode_context_parallel_size": 2}}, 1e-4),
    ],
    ids=["plain", "fp8", "speculation", "ReplaySSM", "context parallelism"],
)
def test_a_prompt_and_its_reply_are_restored_after_a_restart(ours, theirs, options, tolerance):
    prompt_tokens, length, boundary = (119, 14, 128) if "drafts" in options else (128, 66, 192)
    prompt = tokens(prompt_tokens, 1)
    with theirs(**options) as engine:
        turn = prompt + ask(engine, prompt, length, tolerance, **REPEATING).tokens + tokens(3, 2)
        live = ask(engine, turn, 2, tolerance)
        engine.finish()
    with theirs(**options) as engine:
        engine.forget()
        restored = ask(engine, turn, 2, tolerance)
        assert ask(engine, prompt[:70], 2, tolerance).cached == 64
    assert (live.cached, restored.cached) == (boundary, boundary)
    assert restored.logprobs == pytest.approx(live.logprobs, abs=1e-6)

    same_rounding = ROUNDED if tolerance > 1e-3 else {}
    with ours(extra=same_rounding) as engine:
        assert ask(engine, turn, 2, tolerance).cached == boundary


@exhaustive
@pytest.mark.parametrize("window", [None, 48])
def test_a_drafts_own_cache_is_restored(theirs, ours, tmp_path, window):
    sliding = {"use_swa": True, "swa_window_size": window, "mask_token_id": 511}
    changes = {"dflash_config": sliding | {"target_layer_ids": [0, 1]}} if window else {}
    extra = {"speculative_config": own_k3.write_draft(tmp_path / "draft", **changes)}
    prompt, first = tokens(131, 1), 131 - window + 2 if window else 0
    runs = []
    for cached in (0, 128):
        with theirs(extra | {"block_size": 128}) as engine:
            engine.forget()
            assert ask(engine, prompt).cached == cached
            runs += engine.call("on_workers", method="draft_cache", args=[first, 128])
            engine.finish()
    assert len(runs[0]) == 2 * (128 - first)
    assert min(runs[0]) > 0
    assert runs[1] == runs[0]
    with ours() as engine:  # which has no draft, and so other keys
        assert ask(engine, prompt).cached == 0
