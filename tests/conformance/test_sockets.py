"""A command with no parallel flags, on a made-up machine whose two NUMA nodes have a CPU each."""

import json
import os
import re
from contextlib import suppress

import httpx
import psutil
import pytest

from k3_plugin.system import numa
from tests.checkpoints import WIDE, golden
from tests.hosts import two_sockets
from tests.hosts.engine import Engine, EngineDiedError
from tests.hosts.expected import assert_golden, tokens
from tests.hosts.process import run
from tests.hosts.tiered import TieredServer

pytestmark = pytest.mark.skipif(not {0, 1} <= os.sched_getaffinity(0), reason="needs CPUs 0 and 1")

# The tensor ranks, whether experts are split, and the threads and CPUs of the last rank.
SPLIT, WHOLE = [2, True, 1, [1]], [1, False, 2, [0, 1]]
BOUND, UNBOUND = [2, False, 1, [1]], [2, False, 1, [0, 1]]
FLAGS = {
    "vllm": [
        ({}, SPLIT),
        ({"kv_cache_memory_bytes": 2**28}, WHOLE),
        ({"VLLM_BATCH_INVARIANT": "1"}, WHOLE),
        ({"VLLM_CPU_OMP_THREADS_BIND": "nobind"}, WHOLE),
        ({"tensor_parallel_size": 2}, BOUND),
        ({"pipeline_parallel_size": 2}, [1, False, 1, [1]]),
        ({"tensor_parallel_size": 2, "numa_bind": False}, UNBOUND),
    ],
    "sglang": [
        ({}, SPLIT),
        ({"enable_deterministic_inference": True}, WHOLE),
        ({"SGLANG_AUTO_NUMA_BIND": "0"}, WHOLE),
        ({"tp_size": 2}, BOUND),
        ({"dp_size": 2}, [1, False, 1, [1]]),
        ({"tp_size": 2, "numa_node": [1, 0]}, [2, False, 1, [0]]),
        ({"tp_size": 2, "SGLANG_AUTO_NUMA_BIND": "0"}, UNBOUND),
    ],
}


def test_the_hosts_flags_decide_the_layout_and_the_binding(host, tmp_path):
    two_sockets.variables(tmp_path)
    model = {"model" if host == "vllm" else "model_path": str(WIDE)}
    cases = json.dumps([model | flags for flags, _ in FLAGS[host]])
    probe = ("-m", f"tests.{host}.startup_probe", "sockets", tmp_path, cases)
    status, log = run(host, *probe, imported=True)
    assert status == 0, log
    assert json.loads(re.search("RESULT (.*)", log)[1]) == [layout for _, layout in FLAGS[host]]


def bound_processes(server):
    """Finds the host's processes whose threads all keep to one CPU, by that CPU."""
    found = {}
    for process in psutil.process_iter():
        with suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getpgid(process.pid) == os.getpgid(server.process.pid):
                masks = {frozenset(os.sched_getaffinity(each.id)) for each in process.threads()}
                if len(cpus := frozenset().union(*masks)) == 1:
                    found[min(cpus)] = process
    return found


@pytest.mark.exhaustive
def test_a_rank_on_each_node_restores_what_one_rank_stored(host, tmp_path):
    cache, prompt = tmp_path / "cache", tokens(200, 1)
    with TieredServer(host, WIDE, cache) as server:
        server.store(prompt)
        assert "NUMA node" not in server.log or len(numa.nodes()) > 1

    machine = two_sockets.variables(tmp_path) | {"OMP_NUM_THREADS": None}
    with TieredServer(host, WIDE, cache, machine) as server:
        assert "Running 2 tensor-parallel ranks, as this machine has 2 NUMA nodes" in server.log
        assert "exchange tensors through shared memory" in server.log
        for node in (0, 1):
            assert f"Bound this rank to NUMA node {node}, with 1 thread" in server.log
            assert re.search(f"of dense weights .* NUMA node {node}", server.log)
        ranks = bound_processes(server)
        assert ranks.keys() == {0, 1}
        assert "EP1" in server.log
        assert server.ask(prompt) == 192
        assert_golden(golden(WIDE), [server.api.complete(case.prompt, 12) for case in golden(WIDE)])
        assert set(re.findall(r"calls in C\+\+ and (\d+) in Python", server.log)) == {"0"}

        ranks[1].kill()
        with pytest.raises((AssertionError, httpx.TransportError)):
            server.api.complete(prompt, 4)
        server.wait(120)


@pytest.mark.exhaustive
@pytest.mark.vllm
@pytest.mark.parametrize("part", ["sites", "head"])
def test_a_worker_that_fails_and_lives_leaves_no_other_waiting(part):
    with Engine("vllm", WIDE, tp=2) as engine:
        engine.call("on_workers", method="break_rank", args=[1, part])
        with pytest.raises(EngineDiedError):
            engine.generate([[1, 2, 3]], 2)
        assert "rank 1 has left after an error" in engine.log
