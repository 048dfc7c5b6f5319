"""The host's own `serve` command, over HTTP."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.checkpoints import TINY, WIDE, golden
from tests.hosts.expected import TOLERANCE, assert_golden, tokens
from tests.hosts.server import Server


@pytest.mark.parametrize(
    ("program", "forked"),
    [
        pytest.param("vllm", False, marks=pytest.mark.vllm),
        pytest.param("sglang", True, marks=pytest.mark.sglang),
        pytest.param("sglang", False, marks=[pytest.mark.sglang, pytest.mark.exhaustive]),
    ],
)
def test_serve_needs_no_flag(program, forked):
    with Server(program, WIDE, forked=forked, dtype=None) as server:
        server.wait_until_ready()
        answers = [server.api.complete(case.prompt, 1) for case in golden(WIDE)]
        assert "with kernels: cpu (" in server.log
    # This is bf16, so it is only near the golden values.
    for case, answer in zip(golden(WIDE), answers, strict=True):
        assert answer.logprobs[0] == pytest.approx(case.logprobs[0], abs=0.1)


@pytest.fixture(scope="module")
def server(host):
    flags = ["--admin-api-key", "key"] if host == "sglang" else []
    with Server(host, TINY, flags=flags, chunk=128, cramped=True) as server:
        yield server.wait_until_ready()


def test_golden(server):
    assert_golden(golden(TINY), [server.api.complete(case.prompt, 16) for case in golden(TINY)])


def test_an_operator_can_stop_and_start_it(host, server, tmp_path):
    """On a GPU these routes reach for the device, which our platforms must stand in for."""
    routes = {
        "vllm": "/pause /resume /sleep /wake_up",
        "sglang": "/start_profile /stop_profile /pause_generation /continue_generation "
        "/release_memory_occupation /resume_memory_occupation",
    }
    for route in routes[host].split():
        body = {"output_dir": str(tmp_path)} if route == "/start_profile" else {}
        response = server.http.post(route, json=body, headers={"authorization": "Bearer key"})
        assert response.is_success, (route, response.text)
    case = golden(TINY)[0]
    assert_golden([case], [server.api.complete(case.prompt, 16)])


@pytest.mark.parametrize(
    ("requests", "kinds"), [(40, 10), pytest.param(200, 40, marks=pytest.mark.exhaustive)]
)
@pytest.mark.exhaustive_with(host="sglang")
def test_16_clients_with_cancellation_and_preemption(server, requests, kinds):
    rng = random.Random(0)
    stems = [tokens(length, length) for length in (1, 60, 118, 250)]
    distinct = [
        (rng.choice(stems) + tokens(rng.randint(1, 9), seed), rng.randint(1, 30))
        for seed in range(kinds)
    ]
    # Six of these are admitted together and outgrow the cache, whatever the timing.
    distinct.append((tokens(3, 40), 200))
    solo = [server.api.complete(*request) for request in distinct]
    preemptions = server.api.preemptions()

    def client(number):
        choice = kinds if number < 7 else number % kinds
        prompt, max_tokens = distinct[choice]
        if number % 7 == 0:
            server.api.abandon(prompt, 200)
            return
        answer, expected = server.api.complete(prompt, max_tokens), solo[choice]
        assert answer.tokens == expected.tokens
        assert answer.logprobs == pytest.approx(expected.logprobs, abs=TOLERANCE)

    with ThreadPoolExecutor(16) as clients:
        list(clients.map(client, range(requests)))

    assert server.api.preemptions() > preemptions
    deadline = time.monotonic() + 60
    while (leaks := server.api.leaks()) and time.monotonic() < deadline:
        time.sleep(0.5)
    assert not leaks
