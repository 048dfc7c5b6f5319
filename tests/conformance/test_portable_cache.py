"""One store outlives its servers, and serves either host under any parallel layout."""

import shutil

import pytest

from tests import checkpoints
from tests.checkpoints import PREFIX, WIDE, golden
from tests.hosts.expected import assert_golden, tokens
from tests.hosts.tiered import TieredServer
from tests.hosts.ties import reference_model

HOSTS = ("vllm", "sglang")
CASES = golden(WIDE)[2:]
pytestmark = [getattr(pytest.mark, host) for host in HOSTS]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return shutil.copytree(WIDE, tmp_path_factory.mktemp("writers") / "model")


@pytest.fixture(scope="module")
def store(model, tmp_path_factory):
    """Each host stores the golden prompts, under its own name as the salt, and is then killed."""
    folder = tmp_path_factory.mktemp("cache")
    for host in HOSTS:
        with TieredServer(host, model, folder) as server:
            for case in CASES:
                server.store(case.prompt, salt=host)
    return folder


def assert_restores(server, salt):
    for case in CASES:
        server.api.evict()
        answer = server.api.complete(case.prompt, 12, salt)
        assert_golden([case], [answer])
        assert answer.cached == (len(case.prompt) - 1) // 64 * 64


@pytest.mark.parametrize(
    ("reader", "tp", "pp"),
    [
        ("vllm", 1, 2),
        ("sglang", 2, 1),
        pytest.param("vllm", 2, 1, marks=pytest.mark.exhaustive),
        pytest.param("sglang", 1, 2, marks=pytest.mark.exhaustive),
        pytest.param("vllm", 1, 1, marks=pytest.mark.exhaustive),
        pytest.param("sglang", 1, 1, marks=pytest.mark.exhaustive),
    ],
)
@pytest.mark.exhaustive_with(reader="vllm")
def test_c2_after_a_restart_from_both_hosts_under_another_layout(store, tmp_path, reader, tp, pp):
    copy = shutil.copytree(WIDE, tmp_path / "a copy of the checkpoint")
    with TieredServer(reader, copy, store, tp=tp, pp=pp) as server:
        server.api.complete(tokens(300, 1), 1, tmp_path.name)  # so that block ids differ
        for writer in HOSTS:
            assert_restores(server, writer)

        server.store(CASES[0].prompt, tmp_path.name)
        server.store(CASES[1].prompt, tmp_path.name)
        assert_restores(server, tmp_path.name)


@pytest.mark.parametrize("reader", ["vllm", pytest.param("sglang", marks=pytest.mark.exhaustive)])
def test_c5_other_weights_at_the_same_path_miss(store, model, reader):
    tensors = checkpoints.read_tensors(WIDE)
    tensors[f"{PREFIX}layers.0.self_attn.k_proj.weight"] *= -1 - HOSTS.index(reader)
    checkpoints.write(model, checkpoints.read_config(WIDE), tensors)
    reference_model.cache_clear()  # it too knows the old weights by this path
    with TieredServer(reader, model, store) as server:
        assert [server.ask(CASES[0].prompt, writer) for writer in HOSTS] == [0, 0]
