"""vLLM's own recipe for K3 serves through its Rust frontend."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

from demo import quiz
from k3_plugin.hosts.launch import free_port
from tests.cache.servers import wait_for
from tests.hosts.server import Server
from tests.reference_data import ROOT

pytestmark = pytest.mark.vllm


def test_it_serves_a_model_that_takes_images_and_the_caches_metrics(tmp_path):
    port = free_port()
    env = {"K3_CACHE_DIR": str(tmp_path), "K3_CACHE_METRICS": str(port)}
    with Server("vllm", ROOT / "demo/model", env | {"VLLM_USE_RUST_FRONTEND": "1"}) as server:
        messages, question = quiz.conversation(0, turns=2)
        body = {"messages": messages}
        reply = server.wait_until_ready().http.post(
            "/v1/chat/completions", json=body | {"temperature": 0}
        )
        assert reply.is_success, reply.text
        assert question.is_answered_by(reply.json()["choices"][0]["message"]["content"])
        assert "Rust frontend" in server.log
        assert "Images are not served" not in server.log

        url = f"http://127.0.0.1:{port}/metrics"
        assert url in server.log

        def count(name, **labels):
            families = text_string_to_metric_families(server.http.get(url).text)
            samples = [s for family in families for s in family.samples if s.name == name]
            (value,) = (s.value for s in samples if labels.items() <= s.labels.items())
            return value

        def a_worker_has_written():
            server.http.post("/v1/chat/completions", json=body | {"max_tokens": 1})
            return count("k3_cache_bytes_total", tier="disk", direction="write")

        prompt_tokens = reply.json()["usage"]["prompt_tokens"]
        assert count("k3_cache_tokens_total", source="computed") == prompt_tokens
        assert count("k3_cache_hits_total", tier="remote") == 0
        wait_for(a_worker_has_written, "a worker's samples", 60)
