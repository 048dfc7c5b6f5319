import json
import shutil
from importlib.metadata import version

import pytest

from tests.cache.servers import PASSWORD, Valkey
from tests.cache.test_format import STORE
from tests.cli.reports import check, not_ok
from tests.conftest import GPU
from tests.hosts.process import run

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
    report = json.loads(log.splitlines()[-1])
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


def test_an_untested_version(k3, monkeypatch, tmp_path):
    assert check(k3("doctor")[1], "vllm")["detail"].startswith(version("vllm"))
    (package := tmp_path / "vllm-0.99.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: vllm\nVersion: 0.99.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    status, report = k3("doctor")
    assert (status, not_ok(report)) == (1, {"vllm": "failed", "vllm model": "failed"})
    assert "Install vllm~=0.35.0" in check(report, "vllm")["remedy"]

    monkeypatch.setenv("K3_PLUGIN", "on")
    status, report = k3("doctor")
    assert (status, not_ok(report)) == (0, {"vllm": "warning"})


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
