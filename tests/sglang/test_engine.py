"""What only SGLang has: overlap, snapshots from decode, mixed batches and its graph runner."""

import psutil
import pytest

from tests import checkpoints
from tests.checkpoints import TINY
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, reference_logprobs, tokens

pytestmark = pytest.mark.sglang
DECODE_SNAPSHOT = 192  # a multiple of 64, but not of SGLang's own interval of 256


def probe(engine, function):
    (result,) = engine.call("probe", function=f"tests.sglang.{function}")
    return result


class TestScheduler:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_engine(cls):
        with Engine("sglang", TINY, chunk=128, extra={"cuda_graph_bs_decode": [1, 4]}) as engine:
            yield engine

    @pytest.fixture
    def engine(self, shared_engine):
        shared_engine.forget()
        return shared_engine

    def test_our_backends_serve_under_the_overlap_loop(self, engine):
        (rank,) = engine.call("ranks")
        assert rank["loop"] == "event_loop_overlap"
        assert rank["backends"] == [f"k3_sglang.backends.{kind}Backend" for kind in ("Mla", "Kda")]
        assert engine.log.count("k3-plugin's model serves") == 1

    def test_the_next_turn_resumes_from_a_snapshot_taken_in_decode(self, engine):
        prompt = tokens(DECODE_SNAPSHOT - 6, 1)
        (reply,) = engine.generate([prompt], 12)
        turn = prompt + reply.tokens + tokens(5, 2)
        answers = engine.generate([turn])
        assert answers[0].cached == DECODE_SNAPSHOT
        assert_right(TINY, [turn], answers)

    @pytest.mark.parametrize(("length", "reply_tokens"), [(130, 62), (130, 63), (300, 150)])
    def test_the_ends_of_a_prompt_and_of_its_reply_are_both_kept(
        self, engine, length, reply_tokens
    ):
        prompt = tokens(length, 1)
        (reply,) = engine.generate([prompt], reply_tokens)
        turns = [prompt + reply.tokens + tokens(5, 2), prompt + tokens(5, 3)]
        answers = engine.generate(turns)
        computed = length + reply_tokens - 1  # the last token was never fed back
        assert [answer.cached for answer in answers] == [computed // 64 * 64, length // 64 * 64]
        assert_right(TINY, turns, answers)

    def test_decodes_share_a_batch_with_a_chunk_and_keep_its_snapshot(self, engine):
        # The decodes come out of each chunk, which would then end inside a page.
        prompts = [tokens(3, 1), tokens(9, 2), tokens(400, 3)]
        probe(engine, "scheduler_probes.watch_batches")
        probe(engine, "scheduler_probes.watch_prefills")
        replies = engine.call("tokens_only", prompts=prompts, max_tokens=20)
        assert "MIXED" in probe(engine, "scheduler_probes.watch_batches")
        # The GPU's kernels size a chunk's work by its own length, and fold the decodes after it.
        steps = probe(engine, "scheduler_probes.watch_prefills")
        mixed = [step for step in steps if step[0][0] > 1 and step[0][1:] == [1, 1]]
        assert mixed
        for new, lengths, prefills in mixed:
            assert prefills == [0, 1, 0, new[0], lengths[0], lengths[0]]
        for prompt, reply in zip(prompts, replies, strict=True):
            logprobs = reference_logprobs(TINY, prompt + reply[:-1])[len(prompt) - 1 :]
            assert reply == logprobs.argmax(-1).tolist()
        warm = engine.generate(prompts[2:])
        assert warm[0].cached == 384
        assert_right(TINY, prompts[2:], warm)

    def test_no_snapshot_is_counted_from_inside_a_page(self, engine):
        assert probe(engine, "scheduler_probes.snapshot_depths") == {"191": None, "192": 256}

    def test_a_padded_graph_replays_decodes_and_their_snapshots(self, engine):
        # These cross a page and a snapshot in decode, and one row of the graph is padding.
        prompts = [tokens(DECODE_SNAPSHOT - 6, 1), tokens(60, 2), tokens(1, 3)]
        probe(engine, "recorded_graphs.capture")
        try:
            answers = engine.generate(prompts, 20)
            turn = prompts[0] + answers[0].tokens + tokens(5, 4)
            answers += engine.generate([turn])
        finally:
            replays = probe(engine, "recorded_graphs.release")
        assert [3, 4] in replays
        assert [1, 1] in replays
        assert answers[-1].cached == DECODE_SNAPSHOT
        assert_right(TINY, [*prompts, turn], answers)

    def test_each_layer_waits_for_its_cache_to_be_loaded_back(self, engine):
        engine.generate([tokens(5, 1)])
        (rank,) = engine.call("ranks")
        assert probe(engine, "scheduler_probes.layers_awaited") == rank["layers"]

    def test_sampling_with_top_k_and_penalties(self, engine):
        prompt = tokens(20, 1)
        sampling = {"temperature": 1.0, "top_k": 3, "top_p": 0.99, "frequency_penalty": 0.5}
        drawn = {answer.tokens[0] for answer in engine.generate([prompt] * 60, 2, **sampling)}
        assert len(drawn) > 1
        assert drawn <= set(reference_logprobs(TINY, prompt)[-1].topk(3).indices.tolist())

    def test_built_in_models_stay_available(self, engine):
        assert probe(engine, "scheduler_probes.builtin_models") == [
            "sglang.srt.models.llama",
            *["k3_sglang.models.kimi"] * 2,
        ]


def test_a_million_token_context_takes_its_share_of_the_machine(tmp_path):
    config = checkpoints.read_config(max_position_embeddings=1 << 20)
    folder = checkpoints.write(tmp_path, config, checkpoints.read_tensors())
    unset = {"max_total_tokens": None, "max_mamba_cache_size": None, "skip_tokenizer_init": False}
    prompts = [tokens(40, 1)]
    with Engine("sglang", folder, {"OMP_NUM_THREADS": "3"}, extra=unset) as engine:
        assert_right(folder, prompts, engine.generate(prompts))
        memory = probe(engine, "scheduler_probes.memory")
        assert engine.call("ranks")[0]["threads"] == 3
    assert memory["context"] == 1 << 20
    assert 0 < memory["pools"] <= psutil.virtual_memory().total / 2
    # The token table alone would be 1 GiB, were it written.
    assert memory["resident"] < 1.75 * 2**30
    assert memory["sleeps"]
