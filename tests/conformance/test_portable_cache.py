"""One store outlives its servers, and serves either host under any parallel layout."""

import shutil

import pytest

from tests import checkpoints
from tests.checkpoints import PREFIX, WIDE, golden
from tests.hosts.expected import assert_golden, tokens
from tests.hosts.tiered import TieredServer

HOSTS = ("vllm", "sglang")
CASES = golden(WIDE)[2:]
pytestmark = [getattr(pytest.mark, host) for host in HOSTS]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    """Each host stores the golden prompts, under its own name as the salt, and is then killed."""
    folder = tmp_path_factory.mktemp("cache")
    for host in HOSTS:
        with TieredServer(host, WIDE, folder) as server:
            for case in CASES:
                server.store(case.prompt, salt=host)
    return folder


def assert_restores(server, salt):
    for case in CASES:
        server.api.evict()
        answer = server.api.complete(case.prompt, 12, salt)
        assert_golden([case], [answer])
        assert answer.cached == (len(case.prompt) - 1) // 64 * 64


@pytest.mark.parametrize("reader", HOSTS)
@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=["tp2", "pp2"])
def test_c2_after_a_restart_from_both_hosts_under_another_layout(store, tmp_path, reader, layout):
    copy = shutil.copytree(WIDE, tmp_path / "a copy of the checkpoint")
    with TieredServer(reader, copy, store, **layout) as server:
        server.api.complete(tokens(300, 1), 1, tmp_path.name)  # so that block ids differ
        for writer in HOSTS:
            assert_restores(server, writer)

        server.store(CASES[0].prompt, tmp_path.name)
        server.store(CASES[1].prompt, tmp_path.name)
        assert_restores(server, tmp_path.name)


@pytest.mark.parametrize("reader", HOSTS)
def test_c5_other_weights_at_the_same_path_miss(store, tmp_path, reader):
    model = shutil.copytree(WIDE, tmp_path / "model")
    with TieredServer(reader, model, store) as server:
        for writer in HOSTS:
            assert_restores(server, writer)

    tensors = checkpoints.read_tensors(WIDE)
    tensors[f"{PREFIX}layers.0.self_attn.k_proj.weight"] *= -1 - HOSTS.index(reader)
    checkpoints.write(model, checkpoints.read_config(WIDE), tensors)
    with TieredServer(reader, model, store) as server:
        assert [server.ask(CASES[0].prompt, writer) for writer in HOSTS] == [0, 0]
