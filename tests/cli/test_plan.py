"""`test_servers.py` compares a plan with what each host allocates."""

import json
import re
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from demo import DRAFT, MODEL
from k3_kernels.kda.replay import Replay
from k3_kernels.sequences import Sequences
from k3_plugin.checkpoint import rounded
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, open_model
from tests import checkpoints, k31
from tests.checkpoints import TINY
from tests.reference_data import reference_file

GPU = "--device", "gpu"  # which skips the timing of the CPU

# K3's published shape, where it bears on the caches.
MLA_LAYERS = [*range(4, 93, 4), 93]
K3_CACHES = {
    "num_hidden_layers": 93,
    "max_position_embeddings": 2**20,
    "num_attention_heads": 96,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "linear_attn_config": {
        "full_attn_layers": MLA_LAYERS,
        "kda_layers": [n for n in range(1, 94) if n not in MLA_LAYERS],
        "num_heads": 96,
        "head_dim": 128,
        "short_conv_kernel_size": 4,
    },
}


def config_file(folder, config):
    (path := folder / "config.json").write_text(json.dumps(config))
    return path


@pytest.fixture
def deep(tmp_path):
    return config_file(tmp_path, checkpoints.read_config(**K3_CACHES))


def stored_bytes(tensors, padded_heads):
    """All but the padding of `A_log`, which is never loaded."""
    return sum(
        4 * padded_heads if name.endswith("A_log") else tensor.nbytes
        for name, tensor in tensors.items()
    )


def test_k3s_cache_sizes(k3, deep):
    _, plan = k3("plan", deep, *GPU, "--memory", "80GiB", "--context", 2**20)
    model = plan["model"]
    assert (model["state_bytes"], model["token_bytes"]) == (449_372_160, 27_648)
    assert model["sequence_bytes"] == 449_372_160 + 27 * 2**30
    assert model["all_mla_sequence_bytes"] == 93 * 1152 * 2**20


def test_fp8_halves_the_pages_and_bf16_the_state(k3, deep):
    usual, narrow = (
        k3("plan", deep, *GPU, "--memory", "80GiB", *flags)[1]
        for flags in ([], ["--fp8-pages", "--bf16-state"])
    )
    state, history = 69 * 96 * 128 * 128, 69 * 3 * 3 * 96 * 128
    assert narrow["model"]["token_bytes"] == 24 * 576
    assert narrow["model"]["state_bytes"] == 2 * (state + history)
    (before,), (after,) = (plan["hosts"]["sglang"]["stages"] for plan in (usual, narrow))
    assert before["mla_bytes"] == 2 * after["mla_bytes"]
    vllm, sglang = (narrow["hosts"][host]["commands"][0] for host in ("vllm", "sglang"))
    assert " --kv-cache-dtype fp8 --mamba-ssm-cache-dtype bfloat16 " in vllm
    assert " --kv-cache-dtype fp8_e4m3 --mamba-ssm-dtype bfloat16 " in sglang


def test_speculation_counts_the_inputs_that_a_replay_keeps(k3):
    caches, sequences = Caches(model := open_model(TINY), 2), Sequences.of([5, 5], [9, 9])
    caches.lengths, replay = [9, 9], Replay([5, 5], [0, 1], sequences)
    step = caches.advance({0: 5, 1: 5})
    with mock.patch.object(type(step), "replay", return_value=replay):
        model(model.embed(torch.arange(10)), step)
    kept = {id(part): part.nbytes for _, inputs, *_ in replay._layers for part in inputs}

    flags = "--memory", "1GB", "--concurrency", 2, "--drafts", 4
    for host in k3("plan", TINY, *flags)[1]["hosts"].values():
        (stage,) = host["stages"]
        assert stage["speculation_bytes"] == sum(kept.values()) > 0
        parts = ("weight", "kda", "mla", "speculation")
        assert stage["total_bytes"] == sum(stage[f"{part}_bytes"] for part in parts)
    assert "MLA cache  speculation" in k3("plan", TINY, *flags, as_json=False)[1]


def test_a_draft_model_adds_its_weights_and_pages(k3):
    ngram, dspark = (
        k3("plan", MODEL, "--memory", "1GB", *flags)[1]["hosts"]["sglang"]
        for flags in (["--drafts", 7], ["--draft-model", DRAFT])
    )
    (before,), (after,) = ngram["stages"], dspark["stages"]
    weights = sum(tensor.nbytes for tensor in load_file(DRAFT / "model.safetensors").values())
    # Two layers keep a key and a value for two heads of 32, for each token of the pool.
    tokens = int(re.search(r"--max-total-tokens (\d+)", dspark["commands"][0])[1]) + 64
    assert after["total_bytes"] - before["total_bytes"] == weights + tokens * 2 * 2 * 2 * 32 * 2
    assert after["weight_bytes"] == before["weight_bytes"]


def test_with_drafts_no_pipeline_is_suggested(k3):
    flags = "--memory", "141GB", "--drafts", 4, *GPU
    _, plan = k3("plan", reference_file("kimi-k3"), *flags)
    assert plan["hosts"]["vllm"]["suggested_layout"] == {"tp": 16, "pp": 1}


def test_tensor_ranks_share_the_state_but_not_the_mla_cache(k3, deep):
    one, two = (
        k3("plan", deep, *GPU, "--memory", "80GiB", "--tp", tp)[1]["hosts"]["sglang"]["stages"][0]
        for tp in (1, 2)
    )
    assert (one["kda_bytes"], one["mla_bytes"]) == (2 * two["kda_bytes"], two["mla_bytes"])


def test_weights_are_the_checkpoints_bytes(k3):
    _, plan = k3("plan", TINY, "--memory", "1GB", "--pp", 4)
    assert plan["model"]["weight_bytes"] == stored_bytes(checkpoints.read_tensors(), 4)
    cuts = {}
    for name, host in plan["hosts"].items():
        assert sum(s["weight_bytes"] for s in host["stages"]) == plan["model"]["weight_bytes"]
        cuts[name] = [stage["first_layer"] for stage in host["stages"]]
    # The ninth layer goes to vLLM's last stage but one, and to SGLang's last.
    assert cuts == {"vllm": [0, 2, 4, 7], "sglang": [0, 2, 4, 6]}


def test_k31_adds_its_indexer_and_its_keys(k3, tmp_path):
    _, plan = k3("plan", config_file(tmp_path, k31.config()), "--memory", "1GB")
    assert plan["model"]["weight_bytes"] == stored_bytes(k31.tensors(), 4)
    assert plan["model"]["token_bytes"] == 3 * (32 + 8 + 24) * 2


@pytest.mark.parametrize("sparse", [False, True], ids=["k3", "k3.1"])
@pytest.mark.parametrize("width", ["int8", "int4"])
def test_rounding_saves_what_a_loaded_model_saves(k3, monkeypatch, tmp_path, sparse, width):
    folder, savings = k31.write(tmp_path) if sparse else TINY, []

    def counting(kernels, weight, to, quantize=rounded.quantize):
        result = quantize(kernels, weight, to)
        savings.append(weight.nbytes - sum(array.nbytes for array in result[:-1]))
        return result

    monkeypatch.setattr(rounded, "quantize", counting)
    open_model(folder, kernels="reference", numerics=Numerics(width))
    exact = k3("plan", folder, "--memory", "1GB")[1]["model"]["weight_bytes"]
    monkeypatch.setenv("K3_PROJECTIONS", width)
    _, plan = k3("plan", folder, "--memory", "1GB")
    assert plan["numerics"]["int8"] is (width == "int8")
    assert exact - plan["model"]["weight_bytes"] == sum(savings) > 0
    assert plan["hosts"]["vllm"]["stages"][0]["weight_bytes"] == exact - sum(savings)


def test_the_commands_carry_the_numerics(k3, monkeypatch):
    monkeypatch.setenv("K3_PROJECTIONS", "int8")
    _, text = k3("plan", TINY, "--memory", "1GB", "--deterministic", as_json=False)
    assert "with int8 projections" in text
    assert "  K3_PROJECTIONS=int8 VLLM_BATCH_INVARIANT=1 vllm serve " in text
    assert "  K3_PROJECTIONS=int8 sglang serve " in text
    assert text.endswith(" --enable-deterministic-inference\n")


def test_the_released_weights(k3):
    folder = reference_file("kimi-k3")
    status, plan = k3("plan", folder, "--memory", "80GiB", "--tp", 8, "--ep")
    assert plan["model"]["weight_bytes"] == 1_560_860_324_864 - 69 * 32 * 4  # A_log's padding
    assert status == 1
    (stage,) = plan["hosts"]["vllm"]["stages"]
    assert stage["weight_bytes"] > 92 * 896 // 8 * 17_547_264
    assert plan["hosts"]["vllm"]["suggested_layout"] == {"tp": 8, "pp": 3}


@pytest.mark.parametrize("host", ["vllm", "sglang"])
def test_each_limit_is_the_last_that_fits(k3, deep, host):
    def plan(*flags):
        usual = ("--memory", "12GiB", "--context", 20_000, "--concurrency", 2)
        return k3("plan", deep, *GPU, *usual, *flags)[1]["hosts"][host]

    limits = plan()
    for name in ("context", "concurrency"):
        most = limits[f"max_{name}"]
        assert [plan(f"--{name}", n)["fits"] for n in (most, most + 1)] == [True, False]

    crowded = plan("--concurrency", 12)
    assert (crowded["fits"], crowded["commands"]) == (False, [])
    layout = crowded["suggested_layout"]
    assert plan("--concurrency", 12, "--tp", layout["tp"], "--pp", layout["pp"])["fits"]


def test_what_does_not_fit_fails(k3):
    status, text = k3("plan", TINY, "--memory", "100kB", as_json=False)
    assert status == 1
    assert text.count("DOES NOT FIT") == text.count("No layout fits") == 2


def test_a_command_for_each_machine(k3, tmp_path):
    (folder := tmp_path / "my model; v2").mkdir()
    config_file(folder, checkpoints.read_config())
    _, plan = k3("plan", folder, "--memory", "1GB", "--tp", 2, "--ep", "--nodes", 2)
    first, second = plan["hosts"]["vllm"]["commands"]
    assert first.startswith(f"vllm serve '{folder}' ")
    assert "--tensor-parallel-size 2 --enable-expert-parallel" in first
    assert second == first.replace("--node-rank 0", "--node-rank 1") + " --headless"
    assert "--tp-size 2 --ep-size 2" in plan["hosts"]["sglang"]["commands"][1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--tp", 3], "does not divide"),
        (["--pp", 10], "more than the model's 9 layers"),
        (["--drafts", 4, "--pp", 2], "cannot combine drafts with --pp"),
        (["--bf16-state", "--deterministic"], "cannot be combined with a bf16 KDA state"),
        (["--draft-model", DRAFT], "but the model's is"),
        (["--nodes", 2], "must divide the 1 ranks"),
        (["--context", 4097], "limit of 4096"),
        (["--concurrency", 0], "not a whole number above 0"),
        (["--memory", 80], "Give a unit"),
        (["--memory", "plenty"], "is not a size"),
        (["--disk-speed", 7], "Give a unit, as in 7GB"),
        (["--cores", 8], "Give both"),
        (["--cores", 8, "--bandwidth", "fast"], "--bandwidth='fast' is not a size"),
        (["--disk-speed", "7GB", "--device", "gpu"], "only for one CPU machine"),
        (["--prompt", 200, "--context", 100], "longer than the --context"),
        (["--device", "gpu"], "has no GPU"),
    ],
)
def test_bad_input(k3, flags, cause):
    status, message = k3("plan", TINY, *flags)
    assert status == 2
    assert cause in message


def test_a_missing_model(k3, tmp_path):
    status, message = k3("plan", tmp_path / "absent")
    assert (status, "absent is not a folder" in message) == (2, True)
