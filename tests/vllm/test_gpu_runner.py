import pytest

from tests import checkpoints
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, reference_logprobs, tokens
from tests.vllm import plugins

pytestmark = pytest.mark.vllm


@pytest.fixture
def model(tmp_path):
    """A model of two layers, and the variables that put it on the interpreted GPU runner."""
    env = plugins.install_platform(tmp_path, "interpreted_gpu") | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "K3_KERNELS": "triton",
    }
    config = checkpoints.read_config(num_hidden_layers=2, attn_res_block_size=1)
    config["text_config"]["linear_attn_config"].update(kda_layers=[1], full_attn_layers=[2])
    return checkpoints.write(tmp_path / "model", config), env


@pytest.mark.exhaustive
def test_triton_kernels_under_the_gpu_model_runner(model):
    folder, env = model
    prompts = [tokens(1, 1), tokens(150, 2)]  # the second takes a snapshot inside its prefill
    extra = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 22}
    with Engine("vllm", folder, env, chunk=256, extra=extra) as engine:
        engine.assert_served_by_plugin("triton")
        engine.forget()
        cold, warm = engine.generate(prompts, 3), engine.generate(prompts[1:], 3)
        (facts,) = engine.call("on_workers", method="graph_facts")

    assert_right(folder, prompts + prompts[1:], cold + warm)
    assert warm[0].cached == 144
    assert facts["gpu_runner"]
    assert facts["support"] == ["UNIFORM_SINGLE_TOKEN_DECODE"]
    # A graph replays the addresses that it captured, so every decode must use the same ones.
    first, *later = facts["decode_addresses"]
    assert len(later) >= 3
    assert all(addresses == first for addresses in later)


@pytest.mark.exhaustive
def test_vllms_own_drafter_and_rejection_sampler(model):
    """Two favoured tokens make a reply repeat itself, though not always, across a block's end."""
    folder, env = model
    extra = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 22}
    with Engine("vllm", folder, env, chunk=256, drafts=3, extra=extra) as engine:
        engine.assert_served_by_plugin("triton")
        engine.forget()
        block = engine.call("geometry")["block"]
        prompts = [tokens(block - 7, 1), tokens(block - 9, 2), tokens(1, 3)]
        answers = engine.generate(prompts, 14, logit_bias={5: 50, 6: 50})
        assert all(engine.call("draft_counts"))
        next_turns = [[*p, *a.tokens, 7] for p, a in zip(prompts[:2], answers, strict=False)]
        later = engine.generate(next_turns, 2)

    for prompt, answer in zip(prompts, answers, strict=True):
        expected = reference_logprobs(folder, prompt + answer.tokens[:-1])[len(prompt) - 1 :]
        assert answer.tokens == (expected[:, 5:7].argmax(1) + 5).tolist()
        assert answer.logprobs == pytest.approx(expected[range(14), answer.tokens], abs=1e-3)
    assert [answer.cached for answer in later] == [block] * 2
    assert_right(folder, next_turns, later)
