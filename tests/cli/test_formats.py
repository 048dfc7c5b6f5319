"""`k3 plan`, `verify` and `inspect`, on requantised and pruned checkpoints."""

import pytest
from safetensors.torch import load_file

from tests import checkpoints, quantized
from tests.quantized import WRITTEN

pytestmark = pytest.mark.filterwarnings("ignore:A dense weight in")


def folder_of(name, scratch):
    return quantized.pruned(scratch / name) if name == "pruned" else WRITTEN / name


@pytest.mark.parametrize("name", ["k3-nvfp4", "linear-gptq-reordered", "linear-nvfp4", "pruned"])
def test_plan_counts_the_bytes_that_the_files_hold(k3, tmp_path, name):
    folder = folder_of(name, tmp_path)
    stored = sum(tensor.nbytes for tensor in load_file(folder / "model.safetensors").values())
    status, plan = k3("plan", folder, "--memory", "8GiB", "--context", 1024)
    assert status == 0
    assert plan["model"]["weight_bytes"] == pytest.approx(stored, rel=0.02)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(
    "name",
    [
        "linear-nvfp4",
        *(pytest.param(n, marks=pytest.mark.exhaustive) for n in ("k3-int4-zeros", "pruned")),
    ],
)
def test_verify_checks_the_decoders_and_names_the_format(k3, tmp_path, name):
    status, report = k3("verify", folder_of(name, tmp_path))
    details = {check["name"]: check["detail"] for check in report["checks"]}
    assert status == 0
    assert {"linear", "run_experts"} <= details.keys()
    assert details.get("formats") == {
        "linear-nvfp4": "Weights in NVFP4 stay packed. Activations are not quantised, although the "
        "config asks for that.",
        "k3-int4-zeros": "Weights in int4 (groups of 32, zero points) stay packed. Activations are "
        "not quantised.",
    }.get(name)


def test_inspect_shows_each_layers_own_experts(k3, tmp_path):
    page = tmp_path / "page.html"
    _, seen = k3("inspect", folder_of("pruned", tmp_path), "--tokens", 1, 2, 3, "--output", page)
    assert [len(layer["load"]) for layer in seen["experts"]] == list(map(len, quantized.KEPT[1:]))
    assert page.read_text().count('title="7: ') >= 1


def test_inspect_sees_the_same_in_int4_as_in_its_decoded_twin(k3, tmp_path):
    ours, expected = (
        k3("inspect", folder, "--tokens", *range(20), "--output", tmp_path / "page.html")[1]
        for folder in quantized.with_twin("linear-gptq", tmp_path)
    )
    assert ours["experts"] == expected["experts"]
    assert ours["kda"][-1]["retention"] == pytest.approx(expected["kda"][-1]["retention"], abs=1e-4)


@pytest.mark.parametrize("command", [["plan"], ["verify"], ["inspect", "--tokens", 1]], ids=str)
def test_gguf_is_refused_by_name(k3, tmp_path, command):
    status, message = k3(command[0], checkpoints.write_gguf(tmp_path / "k3.gguf"), *command[1:])
    assert status != 0
    assert "are in GGUF" in message
