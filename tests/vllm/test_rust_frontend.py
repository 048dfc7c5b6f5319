"""vLLM's own recipe for K3 serves through its Rust frontend."""

import pytest

from demo import quiz
from tests.hosts.server import Server
from tests.reference_data import ROOT

pytestmark = pytest.mark.vllm


def test_it_serves_a_model_that_takes_images():
    with Server("vllm", ROOT / "demo/model", {"VLLM_USE_RUST_FRONTEND": "1"}) as server:
        messages, question = quiz.conversation(0, turns=2)
        body = {"messages": messages}
        reply = server.wait_until_ready().http.post(
            "/v1/chat/completions", json=body | {"temperature": 0}
        )
        assert reply.is_success, reply.text
        assert question.is_answered_by(reply.json()["choices"][0]["message"]["content"])
        assert "Rust frontend" in server.log
        assert "Images are not served" not in server.log
