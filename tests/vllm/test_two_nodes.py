import pytest

from k3_plugin.hosts.launch import free_port
from tests.cache.servers import wait_for
from tests.checkpoints import WIDE, golden
from tests.hosts.expected import assert_golden, assert_right, tokens
from tests.hosts.server import Server

pytestmark = pytest.mark.vllm


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [{"pp": 2}, {"tp": 2}], ids=["pp", "tp"])
def test_two_nodes_on_loopback_with_a_cache_folder_each(tmp_path, layout):
    cluster = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    prompt, answers = tokens(200, 1), []

    def node(rank, flag):
        env = {"K3_CACHE_DIR": str(tmp_path / f"node {rank}"), "K3_CACHE_RAM": "0"}
        return Server("vllm", WIDE, env, [*cluster, "--node-rank", rank, flag], **layout)

    def cached():
        head.api.evict()
        answers.append(head.api.complete(prompt, 4))
        return answers[-1].cached

    with node(0, "--enable-prompt-tokens-details") as head, node(1, "--headless") as other:
        head.wait_until_ready()
        assert_golden(golden(WIDE), [head.api.complete(case.prompt, 12) for case in golden(WIDE)])
        # The first rank of each stage says so.
        assert "k3-plugin's model serves" in (other if "pp" in layout else head).log
        assert ("over gloo, as they are on several machines" in head.log) == ("tp" in layout)

        wait_for(lambda: cached() == 192, "a hit")
        for record in (tmp_path / "node 1").rglob("*.k3c"):
            record.write_bytes(bytes(record.stat().st_size))
        assert cached() == 0
        wait_for(lambda: cached() == 192, "the lost part to be stored again")
    assert_right(WIDE, [prompt] * len(answers), answers)
