"""`test_servers.py` has the checks of a running server."""

import json
import math
import shutil
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path

import pytest
import torch

from k3_kernels.kernel_set import load_kernels
from k3_kernels.linear import cpu as cpu_linear
from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.cli import main
from k3_plugin.cli.verify import shadow
from k3_plugin.cli.verify.earlier import EarlierReport
from k3_plugin.cli.verify.ledger import Ledger
from k3_plugin.serving import choices
from tests import checkpoints, k31
from tests.checkpoints import PREFIX, TINY, WIDE
from tests.cli import traps
from tests.cli.reports import check, not_ok, statuses
from tests.conftest import GPU

CPU = torch.device("cpu")
STORED = Path(__file__).with_name("report-1.json")
GRID = [[1.0] * 8] * 5
OPS = {"linear", "rms_norm", "activate", "attn_res", "kda", "kda_chunked", "mla", "route"}


@pytest.fixture(scope="module")
def earlier(tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "earlier.json"
    assert main(["verify", str(TINY), "--output", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    """No sequence of the check comes near this limit."""
    return k31.write(tmp_path_factory.mktemp("k31"), index_topk=2048)


@pytest.fixture
def planted(k3, monkeypatch):
    if GPU:
        pytest.skip("the traps are written for the CPU's kernels")

    def run(folder, op, fault):
        kernels = traps.plant(load_kernels("cpu", CPU), op, fault)
        monkeypatch.setattr(choices, "load_kernels", lambda name, device: kernels)
        status, report = k3("verify", folder)
        assert (status, report["passed"]) == (1, False)
        return tuple(report["first_disagreement"].values())

    return run


def test_a_sound_checkpoint_passes_every_op(earlier):
    report = json.loads(earlier.read_text())
    assert statuses(report) == dict.fromkeys({"checkpoint", "run_experts", *OPS}, "ok")
    assert report["first_disagreement"] is None
    assert report["fingerprint"] == fingerprint(TINY)
    assert report["versions"]["torch"] == version("torch")


def test_real_head_sizes_and_k31_pass(k3, sparse):
    assert not_ok(k3("verify", WIDE)[1]) == {}
    status, report = k3("verify", sparse)
    assert (status, statuses(report)["select"]) == (0, "ok")


@pytest.mark.skipif(GPU, reason="both options are for a CPU")
class TestNumerics:
    @pytest.mark.exhaustive_with(width="int8")
    @pytest.mark.parametrize("width", ["int8", "int4"])
    def test_rounding_is_checked_and_agrees_with_an_exact_report(
        self, k3, monkeypatch, earlier, width
    ):
        monkeypatch.setenv("K3_PROJECTIONS", width)
        status, report = k3("verify", TINY, "--deterministic", "--against", earlier)
        assert (status, not_ok(report), statuses(report)[f"linear_{width}"]) == (0, {}, "ok")
        assert ("run_experts_int8" in statuses(report)) == (width == "int4")
        assert report["versions"]["kernels"].endswith(f", deterministic, {width} projections")

    @pytest.mark.parametrize("width", ["int8", "int4"])
    def test_a_fault_in_the_rounding_is_located(self, k3, monkeypatch, width):
        def scales_of_the_wrong_row(weight, to, quantize=cpu_linear.quantize):
            rounded = quantize(weight, to)
            return rounded._replace(scales=rounded.scales.roll(int(to == width), dims=0))

        monkeypatch.setenv("K3_PROJECTIONS", width)
        monkeypatch.setattr(cpu_linear, "quantize", scales_of_the_wrong_row)
        status, report = k3("verify", TINY)
        assert (status, report["first_disagreement"]) == (1, {"layer": 0, "op": f"linear_{width}"})

    def test_a_fault_in_the_deterministic_product_is_located(self, k3, monkeypatch):
        def wrong_if_invariant(out, x, weight, invariant, product=cpu_linear._linear):
            product(out, x, weight, invariant)
            out *= 1.001 if invariant else 1

        monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
        monkeypatch.setattr(cpu_linear, "_linear", wrong_if_invariant)
        status, report = k3("verify", TINY)
        assert (status, report["first_disagreement"]) == (1, {"layer": 0, "op": "linear"})

    def test_a_mode_that_a_server_would_refuse_is_refused(self, k3, monkeypatch):
        monkeypatch.setenv("K3_KERNELS", "reference")
        status, message = k3("verify", TINY, "--deterministic")
        assert (status, "Only the cpu kernels have a deterministic mode" in message) == (2, True)


def test_no_op_escapes_the_comparison():
    fast = load_kernels("cpu", CPU)
    shadowed = shadow.Shadow(fast, load_kernels("reference", CPU), Ledger()).kernels()
    same = {f.name for f in fields(fast) if getattr(fast, f.name) is getattr(shadowed, f.name)}
    assert same == {"name", "description", "scratch"}  # the last only counts bytes


@pytest.mark.parametrize(
    ("op", "fault", "place"),
    [
        ("kda", traps.a_log_read_by_channel, (0, "kda")),
        ("kda", traps.softplus_decay, (0, "kda")),
        ("kda", traps.eps_on_the_mean, (0, "kda")),
        ("kda", traps.state_left_transposed, (0, "kda")),
        ("kda", traps.nan_for_a_decode_among_prefills, (0, "kda")),
        ("kda", traps.overflow_in_a_long_chunk, (0, "kda")),
        ("kda", traps.old_state_kept, (0, "kda")),
        ("kda", traps.snapshot_never_written, (0, "kda_chunked")),
        ("kda", traps.lone_decode_forgets, (0, "kda_chunked")),
        ("activate", traps.situ_uncapped, (0, "activate")),
        ("pack_experts", traps.nibbles_swapped, (1, "run_experts")),
        ("pack_experts", traps.scales_misread, (1, "run_experts")),
        ("route", traps.bias_in_bf16, (1, "route")),
        ("rms_norm", traps.eps_of_the_wrong_norm, (1, "rms_norm")),
        ("mla", traps.rope_dimensions_ignored, (3, "mla")),
        ("residual_stream", traps.bank_gains_the_mix, (4, "attn_res")),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_a_planted_fault_is_located(planted, op, fault, place):
    assert planted(TINY, op, fault) == place


def test_a_fault_in_k31s_choice_is_located(planted, sparse):
    assert planted(sparse, "select", traps.latest_tokens_picked) == (3, "select")


def test_experts_are_sampled_where_there_are_many(planted, k3, tmp_path):
    layers = {**checkpoints.ODD["linear_attn_config"], "kda_layers": [1], "full_attn_layers": [2]}
    changes = {"num_hidden_layers": 2, "linear_attn_config": layers, "num_experts": 128}
    folder = checkpoints.write(
        tmp_path, checkpoints.read_config(**changes, num_experts_per_token=8)
    )
    assert k3("verify", folder)[0] == 0
    assert planted(folder, "pack_experts", traps.nibbles_swapped) == (1, "run_experts")


def test_a_nan_in_the_weights_is_located(k3, tmp_path):
    tensors = checkpoints.read_tensors()
    tensors[f"{PREFIX}layers.2.self_attn.dt_bias"][5] = torch.nan
    status, report = k3("verify", checkpoints.write(tmp_path, tensors=tensors))
    assert (status, report["first_disagreement"]) == (1, {"layer": 2, "op": "kda"})
    assert "suspect the weights" in check(report, "kda")["detail"]


@pytest.mark.parametrize("name", [f"{PREFIX}layers.8.self_attn.g_proj", "mm_projector.proj.2"])
def test_a_wrong_tensor_is_named(k3, tmp_path, name):
    tensors = checkpoints.read_tensors()
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"][1:]
    status, report = k3("verify", checkpoints.write(tmp_path, tensors=tensors))
    assert (status, statuses(report)) == (1, {"checkpoint": "failed"})
    assert name in check(report, "checkpoint")["detail"]


def test_a_cut_off_shard_is_named(k3, tmp_path):
    shard = sorted(checkpoints.write(tmp_path, shards=3).glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-9])
    status, text = k3("verify", tmp_path, as_json=False)
    assert (status, f"{shard} is cut off" in text) == (1, True)


def test_other_kernels_and_shards_agree_with_a_stored_report(k3, monkeypatch, tmp_path):
    """The first release wrote this report, and every later one must read it."""
    checkpoints.resave_as_notepad(stored := shutil.copy(STORED, tmp_path / "r"))
    monkeypatch.setenv("K3_KERNELS", "reference")
    status, report = k3("verify", checkpoints.write(tmp_path, shards=3), "--against", stored)
    # The reference cannot vouch for itself.
    assert (status, not_ok(report)) == (0, {"kernels": "warning"})
    assert "→ reference" in check(report, "earlier versions")["detail"]
    assert "all 9 layers agree" in check(report, "earlier outputs")["detail"]


def test_changed_weights_are_located(k3, earlier, tmp_path):
    tensors = checkpoints.read_tensors()
    tensors[f"{PREFIX}layers.5.block_sparse_moe.routed_expert_up_proj.weight"][40] *= 1.5
    status, report = k3(
        "verify", checkpoints.write(tmp_path, tensors=tensors), "--against", earlier
    )
    assert (status, set(not_ok(report))) == (1, {"earlier weights", "earlier outputs"})
    assert report["first_disagreement"] == {"layer": 5, "op": "feed_forward"}


def test_a_changed_config_is_located(k3, earlier, tmp_path):
    config = checkpoints.read_config()
    del config["text_config"]["linear_attn_config"]["gate_lower_bound"]
    folder = checkpoints.write(tmp_path, config, checkpoints.read_tensors())
    status, report = k3("verify", folder, "--against", earlier)
    assert (status, set(not_ok(report))) == (1, {"earlier outputs"})
    assert report["first_disagreement"] == {"layer": 0, "op": "attention"}


def test_a_report_that_another_tool_saved_again(tmp_path):
    stored = json.loads(STORED.read_text())
    (path := tmp_path / "r.json").write_text(json.dumps(stored | {"format": 1.0}), "utf-16")
    assert EarlierReport.read(path).signatures == stored["signatures"]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 2}, "<= 1.0 - at `$.format`"),
        ({"fingerprint": None}, "got `null` - at `$.fingerprint`"),
        ({"signatures": []}, "length >= 1 - at `$.signatures`"),
        ({"signatures": [{"attention": GRID}]}, "length >= 2 - at `$.signatures[0]`"),
        ({"signatures": [{"attention": GRID, "feed_forward": GRID[1:]}]}, "length >= 5"),
        ({"signatures": [{"attention": GRID, "feed_forward": [["1"] * 8] * 5}]}, "got `str`"),
        ({"signatures": [{"attention": GRID, "feed_forward": [[math.nan] * 8] * 5}]}, "`float` >="),
    ],
)
def test_an_unusable_report_is_refused(k3, earlier, tmp_path, change, cause):
    (path := tmp_path / "r.json").write_text(json.dumps(json.loads(earlier.read_text()) | change))
    status, message = k3("verify", TINY, "--against", path)
    assert (status, cause in message) == (2, True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([], "Name a checkpoint"),
        ([TINY, "--against", TINY / "config.json"], "is not a report"),
        ([TINY, "--against", TINY / "image.png"], "is not valid JSON"),
        ([TINY, "--against", TINY / "absent.json"], "absent.json: No such file"),
        ([TINY, "--output", TINY / "absent" / "r.json"], "writable folder"),
        (["--url", "127.0.0.1:1"], "must look like"),
        (["--url", "http://me:hunter2@127.0.0.1:1"], "K3_API_KEY"),
    ],
)
def test_bad_input(k3, arguments, cause):
    status, message = k3("verify", *arguments)
    assert (status, cause in message, "hunter2" in message) == (2, True, False)
