"""A DSpark draft, in either published format, proposes what it should and changes no output."""

from contextlib import contextmanager

import pytest

from demo import DRAFT, MODEL, quiz
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from tests import dspark, k31
from tests.cache.servers import wait_for
from tests.checkpoints import WIDE
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, tokens

STEPS = 24
SLOW = pytest.mark.exhaustive


def questions(seed):
    """Prompts about one document, which end a little before token 256."""
    vocabulary, reading = Vocabulary.load(MODEL), quiz.reading(seed, 195)
    return [vocabulary.encode_segments(render(reading.messages(q))) for q in reading.questions[:3]]


@contextmanager
def drafting(host, folder, spelling, env=None, **options):
    config = dspark.CONFIG | (dspark.WINDOW if spelling == "speculators" else {})
    draft = dspark.write_as_speculators(folder, config) if spelling == "speculators" else DRAFT
    with Engine(host, MODEL, env, dspark=str(draft), **options) as engine:
        engine.assert_served_by_plugin()
        engine.draft_config = config
        engine.mixed = host == "sglang" or "VLLM_KIMI_K3_AUX_ATTN_RES_STREAM" in (env or {})
        yield engine


@contextmanager
def accepting_and_rejecting(engine):
    before = engine.call("draft_counts")
    yield
    accepted, rejected = engine.call("draft_counts")
    assert accepted > before[0]
    assert rejected > before[1]


def ask_and_check_drafts(engine, prompts, method="generate"):
    """Every rank's drafts must be those of the reference network. Returns the answers."""
    engine.call("take_drafts")
    answers = getattr(engine, method)(prompts, STEPS)
    assert_right(MODEL, prompts, answers)

    due, ends = [], []
    for prompt, answer in zip(prompts, answers, strict=True):
        anchors = range(len(prompt), len(prompt) + STEPS)
        drafts = dspark.expected_drafts(
            engine.draft_config, prompt + answer.tokens, anchors, engine.mixed
        )
        due += [[at, *draft] for at, draft in zip(anchors, drafts, strict=True)]
        ends.append(anchors.stop)
    for seen in engine.call("take_drafts"):
        # A host may draft once more after a request's last token.
        checked = [draft for draft in seen if draft[0] < min(ends)]
        assert len(checked) >= 3 * len(prompts)
        assert [draft for draft in checked if draft not in due] == []
    return answers


def case(host, spelling, *marks, **options):
    name = "-".join([host, spelling, *(key for key in options if key != "env")])
    return pytest.param(
        (host, spelling, options), marks=[getattr(pytest.mark, host), *marks], id=name
    )


class TestEachFormat:
    @pytest.fixture(
        scope="class",
        params=[
            # Each host's recipe names one format.
            case("vllm", "speculators", chunk=256),
            case("sglang", "plain", chunk=128),
            case("vllm", "plain", SLOW, env={"VLLM_KIMI_K3_AUX_ATTN_RES_STREAM": "1"}),
            case("sglang", "speculators", SLOW),
            case("vllm", "speculators", SLOW, tp=2, chunk=128),
            case("sglang", "plain", SLOW, tp=2),
        ],
    )
    @classmethod
    def engine(cls, request, tmp_path_factory):
        host, spelling, options = request.param
        with drafting(host, tmp_path_factory.mktemp("draft"), spelling, **options) as engine:
            yield engine

    def test_alone_and_then_in_a_batch_that_hits(self, engine):
        prompts = questions(0)
        assert all(256 - STEPS < len(prompt) < 256 for prompt in prompts)
        engine.forget()
        with accepting_and_rejecting(engine):
            ask_and_check_drafts(engine, prompts[:1])
            ask_and_check_drafts(engine, prompts[1:2])
        with accepting_and_rejecting(engine):
            assert all(answer.cached >= 128 for answer in ask_and_check_drafts(engine, prompts))

    def test_a_prompt_that_spans_only_the_drafts_blocks_leaves_a_snapshot(self, engine):
        """In vLLM the model's blocks hold 256 tokens here, and the draft's 128."""
        prompts = questions(3)[:1]
        engine.forget()
        engine.generate(prompts, 1)
        assert ask_and_check_drafts(engine, prompts)[0].cached >= 192

    def test_a_next_turn_drafts_from_the_rows_that_decoding_stored(self, engine):
        prompt = questions(1)[0]
        (first,) = engine.generate([prompt], 40)
        (second,) = ask_and_check_drafts(engine, [prompt + first.tokens + prompt[-40:]])
        assert second.cached > len(prompt)

    def test_under_preemption(self, engine):
        with accepting_and_rejecting(engine):
            ask_and_check_drafts(engine, questions(2), "generate_with_preemption")

    def test_prompts_too_short_or_strange_for_the_draft(self, engine):
        prompts = [tokens(count, seed=count) for count in (1, 2, 9)]
        assert_right(MODEL, prompts, engine.generate(prompts, STEPS))

    def test_requests_that_sample(self, engine):
        """The model is so sure of these replies that its nucleus is one token."""
        prompts = questions(4)
        with accepting_and_rejecting(engine):
            answers = engine.generate(prompts, STEPS, temperature=1.0, top_p=0.5)
        assert_right(MODEL, prompts, answers)


@SLOW
@pytest.mark.vllm
def test_a_draft_that_samples_shares_the_samplers_noise(tmp_path):
    """This draft finds all tokens alike. With other noise, it would guess one in hundreds."""
    with Engine("vllm", WIDE, dspark=str(dspark.write_blank(tmp_path, WIDE))) as engine:
        engine.generate([tokens(9, seed=1)], 60, temperature=2.0, seed=1)
        assert engine.call("draft_counts")[0] > 15


@SLOW
@pytest.mark.parametrize("version", ["K3", "K3.1"])
def test_a_draft_that_is_always_wrong(host, tmp_path, version):
    model = WIDE if version == "K3" else k31.write(tmp_path / "model")
    prompts = [tokens(count, seed=count) for count in (3, 120, 250)]
    with Engine(host, model, dspark=str(dspark.write_blank(tmp_path / "draft", model))) as engine:
        assert_right(model, prompts, engine.generate(prompts, 12))
        accepted, rejected = engine.call("draft_counts")
    assert rejected > 20 * accepted


@SLOW
def test_the_tiered_cache_restores_the_drafts_context(host, tmp_path):
    prompts, env = questions(0)[:1], {"K3_CACHE_DIR": str(tmp_path / "cache")}
    with drafting(host, tmp_path / "draft", "plain", env) as engine:

        def restores():
            engine.forget()
            return engine.generate(prompts, 1)[0].cached

        wait_for(restores, "a write")
        engine.forget()
        (answer,) = ask_and_check_drafts(engine, prompts)
        assert answer.cached == 192


@SLOW
def test_the_deterministic_mode_gives_the_same_bits_with_no_draft(host, tmp_path):
    env = {"VLLM_BATCH_INVARIANT": "1"} if host == "vllm" else {}
    extra = {"enable_deterministic_inference": True} if host == "sglang" else {}
    sampling = {"temperature": 2.0, "seed" if host == "vllm" else "sampling_seed": 7}

    def bits(engine):
        answers = engine.generate(questions(0), 40) + engine.generate(questions(0), 40, **sampling)
        return [(answer.tokens, answer.logprobs) for answer in answers]

    with Engine(host, MODEL, env, dtype=None, extra=extra) as engine:
        plain = bits(engine)
    assert [reply for reply, _ in plain[:3]] != [reply for reply, _ in plain[3:]]
    with (
        drafting(host, tmp_path, "speculators", env, dtype=None, extra=extra) as engine,
        accepting_and_rejecting(engine),
    ):
        assert bits(engine) == plain


@SLOW
def test_with_an_fp8_cache_the_reply_is_right_and_most_drafts_are_accepted(host, tmp_path):
    extra, reading = {"kv_cache_dtype": "fp8_e4m3"}, quiz.reading(0, 195)
    with drafting(host, tmp_path, "plain", dtype=None, extra=extra) as engine:
        answers = engine.generate(questions(0), STEPS)
        accepted, rejected = engine.call("draft_counts")
    for question, answer in zip(reading.questions, answers, strict=False):
        assert question.reply in Vocabulary.load(MODEL).decode(answer.tokens)
    assert accepted > rejected > 0


@SLOW
def test_a_reply_may_reach_the_last_position_that_the_draft_has(host, tmp_path):
    config = dspark.CONFIG | {"max_position_embeddings": 256}
    config["rope_parameters"] = {"rope_type": "default", "rope_theta": 10000.0}
    extra = {"max_model_len" if host == "vllm" else "context_length": 300}
    prompts = questions(0)
    env = {"SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1"}  # without which it refuses the draft
    draft = str(dspark.write(tmp_path, config))
    with Engine(host, MODEL, env, dspark=draft, extra=extra) as engine:
        answers = engine.generate(prompts, 298 - max(map(len, prompts)))
    assert_right(MODEL, prompts, answers)
