"""`k3 bench` reports every case through a real host. No test here depends on a speed."""

import json
from functools import cache

import pytest

from benchmarks.make_slice import slice_config
from k3_plugin import K3Error
from k3_plugin.cli.bench import long_context, overhead, ranks
from k3_plugin.cli.bench.cases import SPEED_CASES
from k3_plugin.cli.bench.limits import Limits
from k3_plugin.cli.bench.report import lines
from k3_plugin.cli.bench.rounds import Rounds
from k3_plugin.cli.bench.speculation import cost_with_k3s_experts
from k3_plugin.model.config import K3Config
from tests import checkpoints
from tests.cache.servers import wait_for
from tests.checkpoints import WIDE
from tests.hosts.process import is_alive, quick_python, run

SLICE = K3Config.from_dict(slice_config(experts=32))


def test_the_limits_follow_from_the_slices_known_costs():
    """A token reads 6.64 GB, and takes 8.9 GFLOP with the head that a prefill skips."""
    limits = Limits(26e9, flops_per_second=150e9, bf16_flops_per_second=300e9)
    decode, prefill = (SPEED_CASES[name] for name in ("decode", "prefill-256"))
    assert limits.tokens_per_second(SLICE, decode) == pytest.approx(26 / 6.64, rel=0.005)
    assert limits.tokens_per_second(SLICE, prefill) == pytest.approx(300 / 8.9, rel=0.02)
    assert limits.mla_seconds(SLICE, 1000) == pytest.approx(1000 * 96 * (576 + 512) * 2 / 150e9)


def test_k3s_positions_share_fewer_experts_than_the_slices():
    """Five positions reach 31 of 32 experts, or 77.2 of 896. An expert is 17.55 MB."""
    in_slice = 3 * (31 - 16) * 17.55e6 / 6.64e9
    expected = 1.4 - in_slice + 0.19 * (77.2 / 16 - 1)
    assert cost_with_k3s_experts(SLICE, 1.4) == pytest.approx(expected, abs=0.002)


@pytest.mark.exhaustive
@pytest.mark.vllm
@pytest.mark.sglang
def test_speculation_is_timed_in_both_hosts(k3):
    hosts = [quick_python(host).with_name(host) for host in ("vllm", "sglang")]
    status, report = k3("bench", WIDE, "--hosts", *hosts, "--cases", "speculation", "--threads", 1)
    assert status == 0, report
    steps = {name: got["speculation"]["tokens_a_step"] for name, got in report["engines"].items()}
    assert min(steps.values()) > 2, steps
    assert "sglang: verifying four drafts costs" in "\n".join(lines(report))


@pytest.mark.exhaustive
@pytest.mark.vllm
@pytest.mark.sglang
def test_long_contexts_are_timed_in_both_hosts(k3, tmp_path, monkeypatch):
    monkeypatch.setattr(long_context, "_ROUNDS", 2)
    config = checkpoints.read_config(WIDE, max_position_embeddings=2**16)
    model = checkpoints.write(tmp_path, config, checkpoints.read_tensors(WIDE))
    hosts = [quick_python(host).with_name(host) for host in ("vllm", "sglang")]
    cases = "long-context", "fp8-context"
    status, report = k3("bench", model, "--hosts", *hosts, "--cases", *cases, "--threads", 1)
    assert status == 0, report
    for result in report["engines"].values():
        pages = result["fp8_context"]["mla_cache_bytes"]
        assert 2 * pages["fp8"] == pages["bf16"] == result["long_context"]["mla_cache_bytes"]
    assert "sglang: within a round, a step with fp8 takes" in "\n".join(lines(report))


@pytest.mark.exhaustive
@pytest.mark.vllm
def test_two_ranks_are_timed_beside_one(k3):
    host = quick_python("vllm").with_name("vllm")
    status, report = k3("bench", WIDE, "--hosts", host, "--cases", "ranks", "--threads", 2)
    assert status == 0, report
    ratio = report["engines"]["vllm"]["ranks"]["ratio"]
    assert 0 < ratio["least"] <= ratio["median"] <= ratio["most"]
    assert "vllm: one rank decodes" in "\n".join(lines(report))


def test_two_ranks_need_an_even_number_of_threads():
    with pytest.raises(K3Error, match="halves the threads, and there are 3"):
        ranks.check_threads(3)


@pytest.mark.exhaustive
@pytest.mark.vllm
def test_overhead_is_timed(k3, monkeypatch):
    monkeypatch.setattr(overhead, "_STEPS", 16)
    host = quick_python("vllm").with_name("vllm")
    status, report = k3("bench", WIDE, "--hosts", host, "--cases", "overhead", "--threads", 1)
    assert status == 0, report
    seconds = report["engines"]["vllm"]["overhead_seconds"]
    assert 0 < seconds["least"] <= seconds["median"] <= seconds["most"]
    assert "vllm: a decode step of 93 layers at toy widths takes" in "\n".join(lines(report))


def test_a_machine_that_drifts_between_rounds_leaves_the_ratio_alone():
    machine = iter([10, 10, 40, 40, 20, 30])
    rounds = Rounds({"peer": lambda: next(machine), "ours": lambda: 2 * next(machine)}, 3)
    assert rounds.samples == {"peer": [10, 40, 20], "ours": [20, 80, 60]}
    assert rounds.ratios("ours") == {"peer": {"median": 2, "least": 2, "most": 3}}


@pytest.mark.exhaustive
@pytest.mark.vllm
@pytest.mark.sglang
def test_a_report(k3, tmp_path, monkeypatch):
    names = ["vllm", "sglang"]
    monkeypatch.setattr(Limits, "measure", cache(Limits.measure))  # a reading takes seconds
    hosts = [quick_python(host).with_name(host) for host in names]
    cases = ["decode", "decode-8", "prefill-256", "divergence"]
    options = ["--hosts", *hosts, "--cases", *cases, "--modes", "int8", "--repeats", 1]
    status, report = k3("bench", WIDE, *options, "--threads", 1, "--plot", tmp_path / "speed.png")
    assert status == 0, report
    assert "incomplete" not in report
    assert list(report["engines"]) == [f"{name} int8" for name in names]
    for result in report["engines"].values():
        assert list(result["tokens_per_second"]) == cases[:3]
        assert {case: list(rivals) for case, rivals in result["ratios"].items()} == {
            case: ["limit"] for case in cases[:3]
        }
        assert result["kernels"].endswith("1 thread), int8 projections")
    exact, int8 = (
        report["divergence"][f"k3-plugin {mode}"]["median"] for mode in ("exact", "int8")
    )
    assert 0 < exact < int8 < 0.01
    for narrowed in ("fp8 pages", "bf16 state"):
        assert 1e-7 < report["divergence"][f"k3-plugin {narrowed} alone"]["median"] < 0.01
    assert "sglang int8: up in" in "\n".join(lines(report))
    assert (tmp_path / "speed.png").read_bytes().startswith(b"\x89PNG")


# Sends itself SIGTERM in its second round, after it has listed the server's processes.
STOPPED_BENCH = """
import os, signal, sys, psutil
from k3_plugin.cli import main
from k3_plugin.cli.bench.engine import Engine

measure, rounds = Engine.tokens_per_second, iter([True, False])

def measure_then_stop(engine, case):
    if not next(rounds):
        group = os.getpgid(engine.server.process.pid)
        print("SERVER", *(p for p in psutil.pids() if in_group(p, group)), flush=True)
        os.kill(os.getpid(), signal.SIGTERM)
    return measure(engine, case)

def in_group(pid, group):
    try:
        return os.getpgid(pid) == group
    except OSError:
        return False

Engine.tokens_per_second = measure_then_stop
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.vllm
def test_sigterm_stops_the_server_and_keeps_what_was_measured():
    options = ["--hosts", quick_python("vllm").with_name("vllm"), "--cases", "decode", "decode-8"]
    status, log = run(
        "vllm", "-c", STOPPED_BENCH, "bench", WIDE, *options, "--threads", 1, "--json"
    )
    *_, server, printed = log.splitlines()
    report = json.loads(printed)
    assert (status, report["incomplete"]) == (143, True)
    assert list(report["engines"]["vllm"]["tokens_per_second"]) == ["decode"]
    assert "ended early" in "\n".join(lines(report))
    pids = list(map(int, server.split()[1:]))
    assert len(pids) > 2
    wait_for(lambda: not any(map(is_alive, pids)), "the server's end")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--gguf", "slice.gguf"], "--llama-cpp goes with --gguf"),
        (["--llama-cpp", ".", "--gguf", "absent.gguf"], "absent.gguf is not a file"),
        (["--hosts", "ollama"], "ollama is not a host"),
        (["--hosts", "/absent/vllm"], "/absent/vllm was not found"),
        (["--memory", "8"], "leaves a host no room"),
        (["--plot", "speed.txt"], "needs a .png or .svg"),
        (["--cases", "long-context"], "needs a context of 32,801 tokens"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(k3, arguments, cause):
    status, message = k3("bench", checkpoints.TINY, *arguments)
    assert status == 2
    assert cause in message
