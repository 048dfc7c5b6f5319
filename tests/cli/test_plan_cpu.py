"""`k3 plan` for one CPU machine. docs/performance.md compares its estimates with servers."""

import json
import shutil

import pytest
from huggingface_hub import constants

from k3_plugin.checkpoint.folder import read_json
from k3_plugin.cli.plan import drive, rates, speed
from k3_plugin.model.config import K3Config
from tests import checkpoints
from tests.checkpoint.test_rounded_files import file_bytes
from tests.checkpoints import FIXTURES, TINY
from tests.reference_data import reference_file

pytestmark = pytest.mark.cpu_kernels

A_TOKEN, ALL_EXPERTS = 92 * 16 * 17_547_264, 92 * 896 * 17_547_264


@pytest.fixture
def release(monkeypatch):
    """K3's config, with cores so fast that only the memory and the disk count."""
    monkeypatch.setattr(rates.MeasuredRates, "seconds", lambda *_: 0)
    monkeypatch.setattr(rates.MeasuredRates, "attention_seconds", lambda *_: 0)
    monkeypatch.setattr(speed, "_CORE_SECONDS_A_BYTE", 0)
    return reference_file("kimi-k3")


def test_256_gb_runs_the_release_though_it_does_not_fit(k3, release):
    flags = "--memory", "256GB", "--disk-speed", "7GB"
    status, plan = k3("plan", release, *flags)
    assert (status, plan["fits"], plan["hosts"]["vllm"]["commands"]) == (0, False, [])
    assert plan["hosts"]["vllm"]["suggested_layout"] == {"tp": 8, "pp": 1}
    cpu, exact = plan["cpu"], plan["cpu"]["modes"]["exact"]
    assert cpu["disk"]["checkpoint_bytes"] == pytest.approx(1_560_860_324_864, rel=1e-7)
    assert (exact["dense_bytes"], exact["expert_bytes"]) == (
        pytest.approx(111e9, 0.01),
        ALL_EXPERTS,
    )
    assert 256e9 - 6e9 < exact["dense_bytes"] + exact["held_expert_bytes"] < 256e9 - 3e9
    missing = 1 - exact["held_expert_bytes"] / ALL_EXPERTS
    assert exact["disk_bytes_a_token"] == pytest.approx(missing * A_TOKEN)
    assert exact["decode_tokens_per_second"] == pytest.approx(7e9 / missing / A_TOKEN, rel=0.01)
    assert cpu["commands"] == {
        "vllm": f"vllm serve {release}",
        "sglang": f"sglang serve --model-path {release}",
    }

    status, text = k3("plan", release, *flags, as_json=False)
    assert "runs this model, reading weights from disk" in text
    assert "DOES NOT FIT" not in text
    status, text = k3("plan", release, "--memory", "256GB", "--device", "gpu", as_json=False)
    assert (status, text.count("DOES NOT FIT")) == (1, 2)


def test_memory_alone_may_be_a_gpus_so_the_status_says_whether_it_fits(k3, release, monkeypatch):
    monkeypatch.setattr(drive.Drive, "measure", lambda _: 150e9)
    status, text = k3("plan", release, "--memory", "256GB", as_json=False)
    assert (status, "runs this model" in text, "reads 150 GB/s" in text) == (1, True, True)
    assert "A GPU with that memory could not hold the model" in text
    status, text = k3("plan", release, "--memory", "256GB", "--device", "cpu", as_json=False)
    assert (status, "GPU" in text) == (0, False)


def test_the_rounded_files_need_room_too(k3, release, tmp_path, monkeypatch):
    def plan(free):
        monkeypatch.setattr(drive.Drive, "free_bytes", free)
        return k3("plan", release, "--disk-speed", "7GB/s", as_json=False)

    monkeypatch.setattr("k3_plugin.cli.probing.device.available_bytes", lambda: 60 * 10**9)
    monkeypatch.setattr(drive.Drive, "is_same", lambda *_: True)
    monkeypatch.setenv("K3_ROUNDED_DIR", str(tmp_path))
    download, rounded = 1_560_860_324_864, 31.5e9  # docs/rounding.md
    status, text = plan(int(download + 0.99 * rounded))
    assert (status, text.count("NOT ENOUGH"), "Set K3_ROUNDED_DIR" in text) == (1, 1, True)
    assert plan(int(download + 1.01 * rounded))[0] == 0

    (tmp_path / "v1").mkdir()
    with (tmp_path / "v1/int4-layer0-0.safetensors").open("wb") as finished:
        finished.truncate(10**9)
    assert plan(int(download + 0.99 * rounded))[0] == 0


def test_a_mode_that_is_asked_for_is_kept(k3, release, monkeypatch):
    monkeypatch.setenv("K3_PROJECTIONS", "exact")
    cpu = k3("plan", release, "--memory", "64GB", "--disk-speed", "7GB")[1]["cpu"]
    assert (cpu["mode"], cpu["rounded_disk"]) == ("exact", None)


@pytest.mark.parametrize("name", ["linear-gptq-reordered", "k3-nvfp4"])
def test_a_checkpoint_is_timed_in_its_own_format(k3, monkeypatch, name):
    timed, weight, folder = set(), rates._weight, FIXTURES / "llmcompressor" / name
    monkeypatch.setattr(
        rates, "_weight", lambda kind, *size, **how: timed.add(kind) or weight(kind, *size, **how)
    )
    cpu = k3("plan", folder, "--memory", "8GB")[1]["cpu"]
    quantization = K3Config.from_dict(read_json(folder / "config.json")).quantization
    assert timed - {"bf16", "int8", "int4"} == {format for _, format in quantization.targets}
    assert cpu["notes"] == [quantization.describe()]


@pytest.mark.parametrize(
    ("memory", "holds", "chosen"),
    [("96GB", [False, True, True], "int8"), ("64GB", [False, False, True], "int4")],
)
def test_the_widest_mode_whose_dense_weights_fit_is_chosen(k3, release, memory, holds, chosen):
    cpu = k3("plan", release, "--memory", memory, "--disk-speed", "7GB")[1]["cpu"]
    assert [mode["holds_dense"] for mode in cpu["modes"].values()] == holds
    assert cpu["commands"]["vllm"] == f"K3_PROJECTIONS={chosen} vllm serve {release}"
    exact = cpu["modes"]["exact"]
    assert exact["disk_bytes_a_token"] == pytest.approx(exact["dense_bytes"] + A_TOKEN)


def test_a_prompt_reads_the_missing_experts_once_for_each_chunk(k3, release):
    def seconds(prompt):
        flags = "--memory", "64GB", "--disk-speed", "1GB", "--context", 70_000, "--prompt", prompt
        int4 = k3("plan", release, *flags)[1]["cpu"]["modes"]["int4"]
        missing = ALL_EXPERTS - int4["held_expert_bytes"]
        return prompt / int4["prefill_tokens_per_second"] / (missing / 1e9)

    last_16_tokens = 1 - (1 - 16 / 896) ** 16
    expected = [chunks + last_16_tokens for chunks in (1, 3)]
    assert [seconds(n) for n in (8192, 70_000)] == pytest.approx(expected, rel=0.01)


def test_reading_takes_time_of_the_cores_too():
    step = speed.Step(arithmetic=1, overlapped=2, dense_bytes=0, expert_bytes=4e9)
    assert step.seconds(disk_speed=1e8, cores=2) == 41
    assert 3 < step.seconds(1e12, cores=64) < 3.1 < 4 < step.seconds(1e12, cores=2)


def test_a_server_that_holds_everything_goes_by_its_bandwidth(k3, release, monkeypatch):
    monkeypatch.setattr(drive.Drive, "measure", None)
    flags = "--memory", "2TB", "--cores", 128, "--bandwidth", "800GB"
    status, plan = k3("plan", release, *flags)
    exact = plan["cpu"]["modes"]["exact"]
    assert (status, plan["fits"], exact["disk_bytes_a_token"]) == (0, True, 0)
    reading = (111.2e9 + A_TOKEN) / 600e9
    assert reading < 1 / exact["decode_tokens_per_second"] < reading + 0.02


def test_more_than_one_request_gets_a_cache_of_its_size(k3, release):
    flags = "--memory", "256GB", "--disk-speed", "7GB", "--concurrency", 8
    commands = k3("plan", release, *flags)[1]["cpu"]["commands"]
    assert "--max-num-seqs 8 --kv-cache-memory-bytes " in commands["vllm"]
    # A memory fraction would have to cover every weight.
    assert commands["sglang"].endswith("--max-mamba-cache-size 40")
    server = "--cores", 128, "--bandwidth", "800GB"
    assert "NUMA" in k3("plan", release, *flags, *server)[1]["cpu"]["notes"][0]
    assert not k3("plan", release, *flags, *server, "--tp", 2)[1]["cpu"]["notes"]


def test_with_no_flags_it_looks_at_this_machine_and_downloads_no_weights(
    k3, release, tmp_path, monkeypatch
):
    repo = tmp_path / "models--moonshotai--Kimi-K3"
    (snapshot := repo / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text(snapshot.name)
    raw = json.loads((release / "config.json").read_text())
    raw["text_config"]["num_experts"] *= 1000  # more than any disk has room for
    (snapshot / "config.json").write_text(json.dumps(raw))
    (snapshot / "model-00001-of-000096.safetensors").write_bytes(bytes(1000))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(drive, "_SAMPLE_BYTES", 2**23)
    before = sorted(tmp_path.rglob("*"))

    status, plan = k3("plan")
    if not plan["cpu"]["runs"]:
        pytest.skip("this machine has too little free memory for K3")
    disk = plan["cpu"]["disk"]
    assert (status, disk["folder"]) == (1, str(repo))
    assert disk["missing_bytes"] == disk["checkpoint_bytes"] - 1000 > disk["free_bytes"]
    assert disk["bytes_per_second"] or "Give --disk-speed" in plan["cpu"]["notes"][0]
    assert sorted(tmp_path.rglob("*")) == before


def test_the_real_kernels_are_timed_in_each_mode(k3):
    status, plan = k3("plan", TINY, "--memory", "8GB")
    cpu, config = plan["cpu"], K3Config.from_dict(checkpoints.read_config())
    assert (status, cpu["mode"], cpu["disk"]["missing_bytes"]) == (0, "exact", 0)
    assert list(cpu["modes"]) == ["exact", "int8", "int4"]
    for name, mode in cpu["modes"].items():
        assert mode["rounded_file_bytes"] == file_bytes(config, name)
        assert min(mode["decode_tokens_per_second"], mode["prefill_tokens_per_second"]) > 0
        assert mode["disk_bytes_a_token"] == 0
    assert "runs this model, from memory" in k3("plan", TINY, "--memory", "8GB", as_json=False)[1]


def test_a_drive_that_cannot_be_timed_is_named(k3, release, tmp_path, monkeypatch):
    def refuse(**_):
        raise PermissionError(13, "Permission denied")

    shutil.copy(release / "config.json", tmp_path)
    monkeypatch.setattr(drive.tempfile, "TemporaryFile", refuse)
    status, text = k3("plan", tmp_path, "--memory", "256GB", "--device", "cpu", as_json=False)
    assert (status, text.count("unknown")) == (0, 6)
    assert f"{tmp_path} could not be timed (Permission denied). Give --disk-speed." in text


def test_a_machine_that_cannot_hold_a_host_and_one_request_is_told_so(k3, release):
    status, text = k3("plan", release, "--memory", "4GB", as_json=False)
    assert (status, text.startswith("On a CPU, 3.725 GiB is too little")) == (1, True)
