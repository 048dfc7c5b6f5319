import mmap
import multiprocessing

import psutil
import pytest
import torch

from k3_plugin import K3Error
from k3_plugin.hosts.configs import peek_config
from k3_plugin.hosts.versions import is_tested
from k3_plugin.serving.choices import choose, choose_kernels
from k3_plugin.serving.settings import Settings
from k3_plugin.system import machine
from k3_plugin.system.fork_safety import make_fork_safe

GIB = 2**30


def test_case_spaces_and_empty_values_are_forgiven(monkeypatch):
    monkeypatch.setenv("K3_PLUGIN", " On ")
    monkeypatch.setenv("K3_KERNELS", "")
    settings = Settings.from_environment()
    assert (settings.plugin, settings.kernels) == ("on", "auto")


@pytest.mark.parametrize("variable", ["K3_PLUGIN", "K3_KERNELS"])
def test_a_bad_value_names_its_variable(monkeypatch, variable):
    monkeypatch.setenv(variable, "fast")
    with pytest.raises(K3Error, match=f"{variable}='fast' is not valid. Use one of: auto, "):
        Settings.from_environment()


@pytest.mark.parametrize(
    ("mode", "device", "ours"),
    [("auto", "cpu", True), ("auto", "cuda", False), ("on", "cuda", True), ("off", "cpu", False)],
)
def test_whose_model_serves(monkeypatch, mode, device, ours):
    monkeypatch.setenv("K3_PLUGIN", mode)
    assert choose(device).ours is ours


@pytest.mark.parametrize(
    ("version", "tested"),
    [("0.35.2+cpu", True), ("0.35.0.post1", True), ("0.35.1rc1", False), ("0.35.1.dev7+g1", False)],
)
def test_only_a_release_counts_as_tested(version, tested):
    assert is_tested(version, "~=0.35.0") is tested


def test_another_models_files_are_left_to_the_host(tmp_path):
    """transformers would read the whole file, and would accept this one."""
    (gguf := tmp_path / "model.gguf").write_text('{"architectures": ["Read"]}')
    assert peek_config(str(gguf), None) == {}
    for content in (b"[1]", b"7", b"\xff\xfe{", b'{"configuration_files": 3}'):
        (tmp_path / "config.json").write_bytes(content)
        assert peek_config(str(tmp_path), None) == {}


def test_forced_kernels_that_cannot_run_are_an_error():
    with pytest.raises(K3Error, match="K3_KERNELS=cpu cannot run here"):
        choose_kernels("cpu", torch.device("meta"))


def test_container_limits_bound_threads_and_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_control_groups", lambda controller: [tmp_path])
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "cpu.max").write_text("max 100000\n")
    unlimited = machine.thread_count()
    assert machine.thread_count(ranks=2) == max(1, unlimited // 2)
    (tmp_path / "cpu.max").write_text("150000 100000\n")
    (tmp_path / "memory.max").write_text("4096\n")
    assert (machine.thread_count(), machine.available_bytes()) == (1, 0)
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    assert machine.thread_count(ranks=2) == 5


def test_in_a_container_mapped_weights_still_count_as_available(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: psutil.Process().memory_info().rss)
    size, before = 2**26, machine.available_bytes()
    (tmp_path / "weights").write_bytes(bytes(size))
    with (tmp_path / "weights").open("r+b") as file, mmap.mmap(file.fileno(), 0) as mapped:
        assert not any(mapped[:: mmap.PAGESIZE])
        assert machine.available_bytes() - before == pytest.approx(size, rel=0.2)


def test_a_forked_child_can_use_threads():
    def add():
        torch.set_num_threads(2)
        assert (torch.ones(1 << 22) + 1).sum() == 1 << 23

    threads = torch.get_num_threads()
    assert make_fork_safe()
    add()
    child = multiprocessing.get_context("fork").Process(target=add, daemon=True)
    child.start()
    child.join(120)
    torch.set_num_threads(threads)
    assert child.exitcode == 0
