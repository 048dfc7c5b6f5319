"""The tiered cache under SGLang's own K3 class, which is the one that serves on a GPU."""

import pytest

from tests import checkpoints, dspark, k31
from tests.hosts.expected import assert_right, tokens
from tests.sglang.cached_engine import CachedEngine

pytestmark = pytest.mark.sglang
THROUGHPUT = {"kv_cache_dtype": "fp8_e4m3", "mamba_ssm_dtype": "bfloat16"}


def dense_config():
    """One layer of each kind, with no experts, which SGLang cannot run on a CPU."""
    config = checkpoints.read_config(
        checkpoints.WIDE, num_hidden_layers=2, first_k_dense_replace=2, attn_res_block_size=1
    )
    del config["text_config"]["quantization_config"]
    layers = {"kda_layers": [1], "full_attn_layers": [2], "head_dim": 32}
    config["text_config"]["linear_attn_config"].update(layers)
    return config


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("dense"), dense_config())


@pytest.fixture
def model(dense):
    return dense


def own_class(model, cache, tp=1, draft=None, **arguments):
    env = {"SGLANG_MAMBA_CONV_DTYPE": "float32"}  # which our model sets for itself
    extra = {"own_class": True, **arguments}
    engine = CachedEngine(model, cache, env, tp=tp, dspark=draft and str(draft), extra=extra)
    assert engine.probe("model_module") == ["sglang.srt.models.kimi_k3"] * tp
    return engine


def test_both_ends_of_a_turn_are_stored_and_cross_between_the_classes(model, tmp_path):
    prompt, from_ours = tokens(126, 1), tokens(66, 2)
    with own_class(model, tmp_path) as own, CachedEngine(model, tmp_path) as ours:
        cold = own.ask(prompt, 3)
        turn, retry = prompt + cold.tokens + [7], [*prompt[:66], 7]
        ours.ask(from_ours, 1)
        asked = [(own, turn), (ours, turn), (ours, retry), (own, from_ours)]
        answers = [engine.ask(each, 2) for engine, each in asked]
    assert [answer.cached for answer in (cold, *answers)] == [0, 128, 128, 64, 64]
    assert_right(model, [prompt, *(each for _, each in asked)], [cold, *answers])


@pytest.mark.exhaustive
def test_a_prompts_chunks_leave_one_snapshot(model, tmp_path):
    prompt = tokens(130, 1)
    with own_class(model, tmp_path, chunked_prefill_size=64) as own:
        own.ask(prompt, 2)
        answers = [own.ask(each, 1) for each in (prompt, prompt[:70])]
    assert [answer.cached for answer in answers] == [128, 0]
    assert_right(model, [prompt, prompt[:70]], answers)


@pytest.mark.exhaustive
def test_fp8_pages_and_a_bf16_state_survive_a_restart_and_cross_to_our_class(model, tmp_path):
    prompt = tokens(66, 1)
    with own_class(model, tmp_path, **THROUGHPUT) as own:
        cold = own.ask(prompt, 3)
        (from_radix_cache,) = own.generate([prompt], 3)
    with own_class(model, tmp_path, **THROUGHPUT) as own:
        restored = own.ask(prompt, 3)
    with CachedEngine(model, tmp_path, extra=THROUGHPUT) as ours:
        crossed = ours.ask(prompt, 3)
    with CachedEngine(model, tmp_path) as unrounded:
        assert unrounded.ask(prompt, 1).cached == 0

    assert (cold.cached, restored.cached, crossed.cached) == (0, 64, 64)
    assert restored == from_radix_cache
    for answer in (restored, crossed):  # a cold prompt attends to rows that are not yet rounded
        assert answer.tokens == cold.tokens
        assert answer.logprobs == pytest.approx(cold.logprobs, abs=0.03)


@pytest.mark.exhaustive
def test_each_group_of_data_parallel_attention_reads_the_others_records(model, tmp_path):
    prompt = tokens(66, 1)
    with own_class(model, tmp_path, tp=2, attn_dp_size=2) as own:
        answers = [own.ask(prompt, 2, group) for group in (0, 1)]
    assert [answer.cached for answer in answers] == [0, 64]
    assert_right(model, [prompt] * 2, answers)


@pytest.mark.exhaustive
def test_the_default_recipe_stores_a_state_from_inside_an_accepted_draft(model, tmp_path):
    """A draft of zeros always proposes token 0, which the bias makes the model accept."""
    draft = dspark.write_blank(tmp_path / "draft", model)
    recipe = {"speculative_dspark_block_size": 7, "enable_linear_replayssm_spec": True}
    prompt = tokens(60, 1)
    with own_class(model, tmp_path / "cache", draft=draft, **recipe) as own:
        reply = own.ask(prompt, 9, logit_bias={"0": 100}).tokens
        assert own.call("draft_counts")[0] >= 7
        turn = prompt + reply + tokens(3, 2)
        answer = own.ask(turn, 2)
    assert answer.cached == 64
    assert_right(model, [turn], [answer])


class TestK31:
    """Its indexer needs CUDA. So a stand-in model looks at the real pools, which hold noise."""

    @pytest.fixture(scope="class")
    @classmethod
    def model(cls, tmp_path_factory):
        sizes = {"index_head_dim": 128, "index_num_heads": 32, "index_topk": 2048}
        return checkpoints.write(
            tmp_path_factory.mktemp("k31"), k31.as_k31(dense_config(), **sizes)
        )

    def test_rows_index_keys_and_state_come_back(self, model, tmp_path):
        seen = []
        with own_class(model, tmp_path) as own:
            own.probe("replace_model", prefix=128)
            for seed in (1, 2, 1):
                seen.append((own.ask(tokens(130, seed), 1).cached, *own.probe("seen_by_model")))
        first, other, again = seen
        assert again == (128, first[1])
        assert first[0] == 0
        assert all(other[1][pool] != first[1][pool] for pool in ("kv", "indexer", "mamba"))

    @pytest.mark.exhaustive
    def test_pages_are_found_in_the_layout_that_a_gpu_uses(self, model, dense, tmp_path):
        layout = {"hicache_mem_layout": "page_first", "hicache_io_backend": "kernel"}
        draft = dspark.write_blank(tmp_path / "draft", dense)
        with own_class(model, tmp_path / "cache", draft=draft, **layout) as own:
            own.probe("scramble", seed=1)
            ((ours, sglangs),) = own.probe("second_page")
        assert ours == sglangs
