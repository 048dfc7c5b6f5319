"""The next turn of a chat resumes after the reply, at the block size that K3 gives vLLM."""

import pytest

from tests import checkpoints
from tests.hosts.drafts import script
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, tokens
from tests.vllm.stored import wait_until_stored

pytestmark = pytest.mark.vllm
K3_BLOCK = {"block_size": 5760, "max_model_len": 4096}
OURS = {"kv_connector": "K3Connector", "kv_role": "kv_both"}
OTHER = {
    "kv_connector": "OtherConnector",
    "kv_connector_module_path": "tests.vllm.other_connector",
    "kv_role": "kv_producer",
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Three KDA layers to one MLA layer, which vLLM puts in four groups as it does K3's."""
    config = checkpoints.read_config(num_hidden_layers=4, first_k_dense_replace=4)
    config["text_config"]["linear_attn_config"].update(kda_layers=[1, 2, 3], full_attn_layers=[4])
    return checkpoints.write(tmp_path_factory.mktemp("model"), config)


def ask(engine, prompts, max_tokens=2):
    answers = engine.generate(prompts, max_tokens)
    assert_right(engine.folder, prompts, answers)
    return answers


def next_turns(prompts, replies):
    return [p + reply.tokens + tokens(30, 9) for p, reply in zip(prompts, replies, strict=True)]


def cached(engine, prompts):
    return [answer.cached for answer in ask(engine, prompts)]


@pytest.mark.parametrize(
    ("prompt_tokens", "reply_tokens", "expected", "options"),
    [
        (120, 80, 192, {"extra": K3_BLOCK | {"async_scheduling": True}}),
        pytest.param(1000, 1500, 2496, {"extra": K3_BLOCK}, marks=pytest.mark.exhaustive),
        pytest.param(120, 80, 192, {"extra": K3_BLOCK, "pp": 2}, marks=pytest.mark.exhaustive),
        pytest.param(120, 80, 192, {"tp": 2}, marks=pytest.mark.exhaustive),
    ],
)
def test_live_and_after_a_restart_beside_another_connector(
    model, tmp_path, prompt_tokens, reply_tokens, expected, options
):
    """The first engine has the connector's flag alone and a transposed history, and just ends."""
    env = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1", "VLLM_SSM_CONV_STATE_LAYOUT": "DS"}
    flag = OURS | {"kv_connector_extra_config": {"dir": str(tmp_path)}}
    options = options | {"extra": options.get("extra", {}) | {"kv_transfer_config": flag}}
    prompts = [tokens(prompt_tokens, seed) for seed in (1, 2)]
    branches = [tokens(200, 4) + tokens(150, seed) for seed in (5, 6, 7)]
    with Engine("vllm", model, env, **options) as engine:
        asked_live, asked_later = next_turns(prompts, ask(engine, prompts, reply_tokens))
        assert cached(engine, [asked_live, branches[0]]) == [expected, 0]
        engine.finish()

    env |= {"K3_CACHE_DIR": str(tmp_path), "VLLM_SSM_CONV_STATE_LAYOUT": "SD"}
    with Engine("vllm", model, env, extra=K3_BLOCK | {"kv_transfer_config": OTHER}) as engine:
        # A client that drops the reply's thinking needs the prompt's end instead.
        edited = prompts[1] + tokens(30, 3)
        assert cached(engine, [asked_later, edited]) == [expected, prompt_tokens // 64 * 64]
        for branch, shared in zip(branches, (320, 0, 192), strict=True):
            assert cached(engine, [branch]) == [shared]
            wait_until_stored(model, tmp_path, branch)
            engine.forget()


class TestWithNoTiers:
    @pytest.fixture(scope="class", params=[4, pytest.param(0, marks=pytest.mark.exhaustive)])
    @classmethod
    def shared_engine(cls, model, request):
        extra = K3_BLOCK | {"num_gpu_blocks_override": 80}
        with Engine("vllm", model, drafts=request.param, extra=extra) as engine:
            engine.interval = 128 if request.param else 64
            yield engine

    @pytest.fixture
    def engine(self, shared_engine):
        shared_engine.forget()  # which fails if a block was never freed
        return shared_engine

    def test_at_most_128_tokens_are_recomputed(self, engine):
        """A reply's last token is never fed back, so only the third runs a step at 256."""
        prompts = [tokens(length, length) for length in (126, 127, 128)]
        replies = ask(engine, prompts, 130)
        resumed = cached(engine, next_turns(prompts, replies))
        assert resumed == [256 - engine.interval, 256 - engine.interval, 256]
        assert cached(engine, [prompt + tokens(5, 1) for prompt in prompts]) == [112] * 3

    def test_h1_a_shared_prefix_hits_by_the_third_request(self, engine):
        prompts = [tokens(100, 1) + tokens(40, seed) for seed in (2, 3, 4)]
        assert [cached(engine, [prompt]) for prompt in prompts] == [[0], [0], [96]]

    def test_accepted_drafts_stop_on_the_boundary(self, engine):
        if engine.interval == 64:
            pytest.skip("this engine drafts nothing")
        prompts = [tokens(length, length) for length in range(118, 123)]
        replies = ask(engine, prompts, 20)
        engine.forget()
        scripts = [script(p, reply.tokens) for p, reply in zip(prompts, replies, strict=True)]
        engine.call("script_drafts", scripts=scripts)
        before, _ = engine.call("draft_counts")
        ask(engine, prompts, 20)
        engine.call("script_drafts", scripts=None)
        assert engine.call("draft_counts")[0] - before >= 14 * len(prompts)
        assert cached(engine, next_turns(prompts, replies)) == [128] * len(prompts)

    @pytest.mark.exhaustive
    def test_snapshots_give_way_when_blocks_run_short(self, engine):
        prompts = [tokens(120, seed) for seed in range(19)]  # each needs 4 of the 79 blocks to run
        replies = ask(engine, prompts, 140 - engine.interval)
        assert engine.call("preemptions")
        assert min(cached(engine, next_turns(prompts, replies))) == 0
        engine.forget()
