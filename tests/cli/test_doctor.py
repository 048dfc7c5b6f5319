import json
import logging
import shutil
import sys

import pytest

from k3_plugin.cli.doctor import trial
from k3_plugin.hosts import trials
from k3_plugin.hosts.versions import may_extend
from tests.cache.servers import PASSWORD, Valkey
from tests.cache.test_format import STORE
from tests.checkpoints import FIXTURES
from tests.cli.reports import check, not_ok
from tests.conftest import GPU
from tests.hosts.process import quick_python, run
from tests.vllm import plugins

pytestmark = pytest.mark.skipif(GPU, reason="the verdicts are those for a machine with no GPU")

DOCTOR = """
import sys
from k3_plugin.cli import main
status = main(["doctor", "--json"])
assert not {"vllm", "sglang"} & set(sys.modules)
sys.exit(status)
"""


@pytest.mark.parametrize(
    "host", [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")]
)
def test_each_hosts_environment_is_healthy(host):
    status, log = run(host, "-c", DOCTOR)
    report = json.loads(next(line for line in log.splitlines() if line.startswith("{")))
    assert (status, not_ok(report)) == (0, {})
    assert "k3-plugin's model class would serve" in check(report, f"{host} model")["detail"]
    assert check(report, "kernels")["detail"].startswith("cpu (")


@pytest.mark.parametrize(
    ("variable", "value", "name", "status", "cause"),
    [
        ("K3_PLUGIN", "off", "vllm model", "failed", "K3_PLUGIN=off"),
        ("K3_PLUGIN", "maybe", "settings", "failed", "K3_PLUGIN='maybe'"),
        ("VLLM_PLUGINS", "other", "vllm", "failed", "VLLM_PLUGINS"),
        ("K3_KERNELS", "reference", "kernels", "warning", "K3_KERNELS=reference"),
        ("K3_CPU_ISA", "mmx", "kernels", "failed", "K3_CPU_ISA"),
        ("K3_CACHE_RAM", "lots", "cache", "failed", "K3_CACHE_RAM"),
        ("K3_CACHE_RAM", "900TB", "cache ram", "failed", "free"),
        ("K3_CACHE_DISK", "900PB", "cache disk", "warning", "would fill it"),
    ],
)
def test_each_problem_has_a_remedy(k3, monkeypatch, tmp_path, variable, value, name, status, cause):
    monkeypatch.setenv("K3_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv(variable, value)
    exit_status, report = k3("doctor")
    found = check(report, name)
    assert (exit_status, found["status"]) == (int(status == "failed"), status)
    assert cause in found["detail"]
    assert found["remedy"]
    assert not (tmp_path / "cache").exists()


@pytest.fixture
def untested(monkeypatch, tmp_path):
    """Makes the installed vLLM pass for version 0.99.0, here and in every child."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PYTHONPATH", plugins.install(tmp_path, "vllm", "0.99.0")["PYTHONPATH"])
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


@pytest.fixture
def forked(monkeypatch):
    """Starts the trial's processes from an imported vLLM, which saves a minute."""
    monkeypatch.setattr(sys, "executable", str(quick_python("vllm")))


def turns_on():
    return may_extend.__wrapped__("vllm", "~=0.35.0", logging.getLogger())


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_an_untested_version_that_passes_its_trial_turns_on(k3, forked, untested):
    assert not turns_on()
    status, report = k3("doctor")
    assert (status, not_ok(report)) == (0, {})
    assert "0.99.0, outside the tested ~=0.35.0, passed" in check(report, "vllm")["detail"]
    assert turns_on()
    assert not trials.has_passed("vllm", "0.99.1")


def test_a_pass_in_format_1_is_still_trusted(k3, untested, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(FIXTURES / "trial-format-1"))
    monkeypatch.setattr(sys, "executable", "/absent")  # so a second trial would fail
    assert turns_on()
    assert not_ok(k3("doctor")[1]) == {}


def break_host(monkeypatch, folder, code):
    """Runs `code` first in the process that checks the reaches."""
    rest = "sys.argv = sys.argv[2:]\nrunpy.run_module(sys.argv[0], run_name='__main__')"
    (folder / "broken.py").write_text(f"import runpy, sys\n{code}\n{rest}")
    (folder / "python").write_text(f'#!/bin/sh\nexec {sys.executable} {folder}/broken.py "$@"\n')
    (folder / "python").chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(folder / "python"))


@pytest.mark.vllm
@pytest.mark.exhaustive
def test_a_trial_names_what_has_moved(k3, forked, untested, monkeypatch):
    moves = "import vllm.v1.worker.gpu_worker as w, vllm.reasoning as r\n"
    moves += "del w.Worker.reload_weights, r.ReasoningParserManager"
    break_host(monkeypatch, untested, moves)
    status, report = k3("doctor")
    assert (status, not_ok(report)) == (1, {"vllm": "failed", "vllm model": "failed"})
    assert "gpu_worker:Worker.reload_weights has moved" in check(report, "vllm")["detail"]
    assert "cannot import name 'ReasoningParserManager'" in check(report, "vllm")["detail"]
    assert "Install vllm~=0.35.0" in check(report, "vllm")["remedy"]
    assert not turns_on()

    monkeypatch.setenv("K3_PLUGIN", "on")
    status, report = k3("doctor")
    assert (status, not_ok(report)) == (0, {"vllm": "warning"})


@pytest.mark.sglang
def test_a_trial_notices_wrong_numbers_in_every_way_of_asking(monkeypatch):
    """The server computes with int8 weights, and the reference does not."""
    monkeypatch.setattr(sys, "executable", str(quick_python("sglang")))
    monkeypatch.setitem(trial._VARIABLES, "K3_PROJECTIONS", "int8")
    ways = {problem.split()[1] for problem in trial.try_host("sglang")}
    assert ways == {"solo", "chunked", "batched", "restored"}


def test_int8_and_the_deterministic_mode(k3, monkeypatch):
    monkeypatch.setenv("K3_PROJECTIONS", "int8")
    detail = check(k3("doctor", "--deterministic")[1], "kernels")["detail"]
    assert "deterministic, int8 projections" in detail
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("K3_KERNELS", "reference")
    assert not_ok(k3("doctor")[1]) == {"kernels": "failed"}


def test_a_damaged_index_and_its_remedy(k3, monkeypatch, tmp_path):
    monkeypatch.setenv("K3_CACHE_DIR", str(shutil.copytree(STORE, tmp_path / "cache")))
    assert k3("doctor")[0] == 0
    (tmp_path / "cache/v1/index.sqlite").write_bytes(b"rubbish" * 999)
    status, text = k3("doctor", as_json=False)
    assert (status, "`k3 cache prune`" in text) == (1, True)
    k3("cache", "prune")
    assert k3("doctor")[0] == 0


def test_the_remote_tier(k3, monkeypatch, tmp_path):
    from valkey import Valkey as Client

    def verdict(url):
        monkeypatch.setenv("K3_CACHE_REMOTE", url)
        _, report = k3("doctor")
        assert PASSWORD[-8:] not in json.dumps(report)
        return check(report, "cache remote")["status"]

    monkeypatch.setenv("K3_CACHE_DIR", str(tmp_path / "cache"))
    with Valkey(tmp_path) as server, Client.from_url(server.url) as client:
        assert verdict(server.url) == "warning"
        monkeypatch.setenv("K3_CACHE_SECRET", "sixteen characters or more")
        assert verdict(server.url) == "ok"
        assert client.dbsize() == 0
        assert verdict(server.url.replace("pa55", "wrong")) == "failed"
        client.config_set("maxmemory", 1)
        assert verdict(server.url) == "warning"
    assert verdict(server.url) == "failed"
