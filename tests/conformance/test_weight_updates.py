"""The cache's keys name the weights, so an attempt to replace those turns the cache off."""

import pytest

from tests.checkpoints import TINY
from tests.hosts.expected import tokens
from tests.hosts.tiered import TieredServer

UPDATES = {
    "vllm": ("/collective_rpc", {"method": "reload_weights"}),
    "sglang": ("/update_weights_from_disk", {"model_path": str(TINY)}),
}


@pytest.mark.exhaustive_with(host="sglang")
def test_nothing_is_restored_or_saved_after_an_update(host, tmp_path):
    stored, fresh = tokens(200, 1), tokens(200, 2)
    flags = ["--admin-api-key", "key"] if host == "sglang" else []
    with TieredServer(host, TINY, tmp_path, flags=flags) as server:
        server.http.headers.update({"Authorization": "Bearer key", "Connection": "close"})
        server.store(stored)
        assert server.ask(stored) == 192

        route, body = UPDATES[host]
        reply = server.http.post(route, json=body)
        assert not reply.is_success
        assert "k3-plugin cannot replace its weights" in reply.text

        assert server.ask(fresh) == 0
        assert server.ask(stored) == 0
        assert server.ask(fresh) == 0
        assert server.stored_tokens(fresh) == 0
        assert "the tiered cache is off until a restart" in server.log
