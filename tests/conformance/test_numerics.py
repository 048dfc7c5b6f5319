"""The deterministic mode and rounded projections, each through a host's own server."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest
import torch

from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests.cache.servers import Valkey, wait_for
from tests.checkpoints import WIDE, golden
from tests.hosts.expected import TOLERANCE, tokens
from tests.hosts.tiered import TieredServer

PROMPT, MATES = tokens(300, 1), [tokens(length, length) for length in (1, 7, 70, 130, 333)]
INT4 = Numerics("int4")


class DeterministicServer(TieredServer):
    """In bf16, where one differing bit soon changes a token."""

    def __init__(self, host, folder, env, **options):
        switch = {"VLLM_BATCH_INVARIANT": "1"} if host == "vllm" else {}
        flags = ["--enable-deterministic-inference"] if host == "sglang" else []
        super().__init__(host, WIDE, folder, env | switch, flags, dtype=None, **options)
        self.numerics = Numerics(deterministic=True).key_facts("cpu", 1, 1, 1)

    def bits(self, salt, cached):
        """Greedy tokens with their log-probabilities, unrounded."""
        answer = self.api.complete(PROMPT, 12, salt)
        assert answer.cached in cached
        return answer.tokens, answer.logprobs

    def among_others(self, ask):
        """Asks while the host's own count shows that others are decoding, and more arrive."""
        with ExitStack() as streams, ThreadPoolExecutor(len(MATES)) as clients:
            for mate in MATES[:3]:
                streams.enter_context(self.api.stream(mate, 4000))  # all that fit
            wait_for(lambda: self.api.running() == 3, "three running requests")
            others = [clients.submit(self.api.complete, mate, 4, "mates") for mate in MATES]
            answer = ask()
            assert all(other.result().tokens for other in others)
            assert self.api.running() >= 3
            assert self.api.preemptions() == 0
        wait_for(lambda: not self.api.running(), "an idle server")
        return answer


@pytest.mark.exhaustive_with(host="sglang")
def test_m10_equal_bits_alone_batched_rechunked_speculating_and_from_every_tier(host, tmp_path):
    cold, warm = [0], range(256, 300)
    with Valkey(tmp_path) as remote:
        env = {"K3_CACHE_REMOTE": remote.url}
        with DeterministicServer(host, tmp_path / "first", env) as server:
            assert "with kernels: cpu (" in server.log
            assert "deterministic" in server.log.partition("with kernels")[2].splitlines()[0]
            alone = server.bits(None, cold)
            assert server.bits(None, warm) == alone
            assert server.among_others(lambda: server.bits("batched", cold)) == alone
            server.wait_until_stored(PROMPT, folder=tmp_path / "elsewhere", remote=remote.url)
            server.api.evict()
            assert server.bits(None, warm) == alone
            assert server.metric("hits_total", tier="ram") >= 1

            def sample(seed):
                return server.api.complete(PROMPT, 12, seed=seed).tokens

            assert sample(1) == server.among_others(lambda: sample(1)) != sample(2)

        env |= {"K3_CACHE_RAM": "0", "OMP_NUM_THREADS": "2"}
        with DeterministicServer(host, tmp_path / "second", env, chunk=64, drafts=4) as server:
            assert server.bits(None, warm) == alone
            assert server.metric("hits_total", tier="remote") >= 1
            assert server.among_others(lambda: server.bits("chunked", cold)) == alone
            server.wait_until_stored(PROMPT, "chunked")
            server.api.evict()
            assert server.bits("chunked", warm) == alone
            assert server.metric("hits_total", tier="disk") >= 1

            # A server in the default mode would find none of this, nor be trusted by this one.
            server.numerics = None
            assert server.stored_tokens(PROMPT, "chunked") == 0


@pytest.mark.exhaustive
def test_int8_gives_the_references_output_and_has_keys_of_its_own(host, tmp_path):
    reference = open_model(WIDE, torch.float32, "reference", numerics=Numerics("int8"))
    with TieredServer(host, WIDE, tmp_path, {"K3_PROJECTIONS": "int8"}) as server:
        assert ", int8 projections" in server.log
        for case in golden(WIDE):
            (logprob,) = server.api.complete(case.prompt, 1).logprobs
            logits = extend(Caches(reference), {0: case.prompt})[0][-1]
            assert logprob == pytest.approx(logits.log_softmax(-1).max().item(), abs=TOLERANCE)
            assert logprob != pytest.approx(case.logprobs[0], abs=TOLERANCE)
        server.api.complete(PROMPT, 1)
        server.numerics = {"projections": "int8"}
        server.wait_until_stored(PROMPT)
        server.numerics = None
        assert server.stored_tokens(PROMPT) == 0


@pytest.mark.exhaustive_with(host="vllm")
@pytest.mark.exhaustive_with(tp=2)
@pytest.mark.parametrize("tp", [1, 2])
def test_int4_is_mapped_from_files_and_has_keys_of_its_own(host, tmp_path, tp):
    models = [open_model(WIDE, torch.float32, "reference", numerics=n) for n in (INT4, None)]
    env = {"K3_PROJECTIONS": "int4", "K3_ROUNDED_DIR": str(tmp_path / "rounded")}
    with TieredServer(host, WIDE, tmp_path / "cache", env, tp=tp) as server:
        assert ", int4 projections" in server.log
        assert "Rounding int4 weights" in server.log
        files = {str(path) for path in tmp_path.glob("rounded/v1/*.safetensors")}
        maps = (p.info["memory_maps"] or [] for p in psutil.process_iter(["memory_maps"]))
        mapping = [areas for areas in maps if files <= {area.path for area in areas}]
        assert (len(files), len(mapping)) == (models[0].config.num_layers + 1, tp)

        answer = server.api.complete(PROMPT, 24)
        assert "and 0 in Python" in server.log
        distances = []
        for model in models:
            logits = extend(Caches(model), {0: PROMPT + answer.tokens[:-1]})[0][-24:]
            theirs = logits.log_softmax(-1)[range(24), answer.tokens]
            distances.append((theirs - torch.tensor(answer.logprobs)).abs().median())
        # A last bit can tip an activation's rounding, so the reference is near, but not equal.
        assert distances[0] < distances[1] / 4

        server.numerics = {"projections": "int4"}
        server.wait_until_stored(PROMPT)
        for server.numerics in (None, {"projections": "int8"}):
            assert server.stored_tokens(PROMPT) == 0
