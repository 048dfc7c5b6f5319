import pytest

from k3_plugin.hosts.launch import free_port
from tests.checkpoints import WIDE, golden
from tests.hosts.expected import assert_golden
from tests.hosts.server import Server

pytestmark = pytest.mark.vllm


def test_two_nodes_on_loopback():
    cluster = ["--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    with (
        Server("vllm", WIDE, flags=[*cluster, "--node-rank", 0], pp=2) as head,
        Server("vllm", WIDE, flags=[*cluster, "--node-rank", 1, "--headless"], pp=2) as other,
    ):
        head.wait_until_ready()
        assert_golden(golden(WIDE), [head.api.complete(case.prompt, 12) for case in golden(WIDE)])
        assert "k3-plugin's model serves" in other.log
