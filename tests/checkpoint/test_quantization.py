"""Reading `quantization_config` and pruned layers, and refusing the rest by name."""

import json
import re
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.make_kimi_linear import in_int4
from k3_kernels.formats.int4 import Int4
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.formats.nvfp4 import NVFP4
from k3_plugin import K3Error
from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.checkpoint.folder import locate, locate_readable, read_json
from k3_plugin.checkpoint.foreign import refuse_kimi_gguf
from k3_plugin.checkpoint.layout import stored_tensors, tensor_slices
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import GroupRank, check_degrees
from tests import checkpoints, quantized
from tests.quantized import NAMES, WRITTEN
from tests.reference_data import reference_file

INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}
FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
ADVICE = "which k3-plugin does not read.*Download one of those instead: moonshotai/Kimi-K3"


def scheme(weights=INT4, format="pack-quantized", targets=("Linear",), **more):
    group = {"targets": list(targets), "weights": weights}
    method = {"quant_method": "compressed-tensors", "format": format}
    return method | {"config_groups": {"group_0": group}} | more


def config_with(quantization):
    return K3Config.from_dict(checkpoints.read_config() | {"quantization_config": quantization})


def open_checkpoint(folder):
    return Checkpoint(folder, K3Config.from_dict(read_json(folder / "config.json")))


def edited(name, folder, change):
    """A copy of one of llmcompressor's checkpoints, after `change(config, tensors)`."""
    config = read_json(WRITTEN / name / "config.json")
    tensors = load_file(WRITTEN / name / "model.safetensors")
    change(config["quantization_config"], tensors)
    return checkpoints.write(folder, config, tensors)


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({"group_size": 128, "actorder": "static"}, Int4(128)),
        ({"group_size": 64, "symmetric": False, "actorder": "weight"}, Int4(64, zero_points=True)),
        ({"actorder": "group"}, Int4(32, reordered=True)),
        ({"actorder": True}, Int4(32, reordered=True)),
        ({"strategy": "channel", "group_size": None}, Int4(None)),
        ({"strategy": None, "group_size": -1}, Int4(None)),
    ],
)
def test_the_spellings_of_int4(weights, expected):
    assert config_with(scheme(INT4 | weights)).expert_formats(1) == [expected] * 3


def test_the_most_specific_target_wins_and_ignore_beats_all():
    prefix = "language_model.model.layers.1"
    groups = {
        "a": {"targets": ["Linear"], "weights": INT4, "format": "pack-quantized"},
        "b": {"targets": [r"re:.*experts\.\d+\.down_proj"], "weights": FP4},
        "c": {"targets": ["re:.*self_attn"], "weights": INT4 | {"group_size": 64}},
        "d": {"targets": [f"{prefix}.self_attn.o_proj"], "weights": INT4 | {"group_size": 128}},
    }
    ignore = [f"{prefix}.self_attn.k_proj", "re:.*lm_head"]
    config = config_with(scheme(format="mixed-precision", config_groups=groups, ignore=ignore))
    formats = {name: part.format for name, part in tensor_slices(config).items()}
    for module, expected in {
        "layers.1.block_sparse_moe.experts.7.w1": Int4(32),
        "layers.1.block_sparse_moe.experts.7.w2": NVFP4,
        "layers.1.block_sparse_moe.gate": None,
        "layers.1.self_attn.q_proj": Int4(64),
        "layers.1.self_attn.o_proj": Int4(128),
        "layers.1.self_attn.k_proj": None,
        "layers.2.self_attn.k_proj": Int4(64),
        "embed_tokens": None,
        "lm_head": None,
    }.items():
        assert formats[f"{module}.weight"] == expected, module


def test_a_config_with_no_groups_means_mxfp4_experts():
    slices = tensor_slices(config_with({"quant_method": "mxfp4"}))
    assert all((part.format == MXFP4) == (".experts." in name) for name, part in slices.items())


@pytest.mark.parametrize("name", [name for name in NAMES if name != "k3-int4-zeros"])
def test_the_config_alone_tells_what_llmcompressor_packed(name):
    config = K3Config.from_dict(read_json(WRITTEN / name / "config.json"))
    assert open_checkpoint(WRITTEN / name).slices() == tensor_slices(config)


@pytest.mark.parametrize("ignore", [[], ["re:.*"]], ids=["too short", "too long"])
def test_the_files_overrule_a_wrong_ignore_list(tmp_path, ignore):
    folder = edited("linear-gptq", tmp_path, lambda config, _: config.update(ignore=ignore))
    assert open_checkpoint(folder).slices() == open_checkpoint(WRITTEN / "linear-gptq").slices()


@pytest.mark.parametrize(
    ("model", "published"), [("kimi-linear-48b", 30.53e9), ("kimi-k3", 1645.9e9)]
)
@pytest.mark.exhaustive_with(model="kimi-k3")
def test_the_real_builds_have_their_published_sizes(model, published):
    """Those of cyankiwi's AWQ build and of RedHatAI's NVFP4 one."""
    raw = json.loads(reference_file(f"{model}/config.json").read_text())
    if model == "kimi-k3":
        ignore = raw["text_config"]["quantization_config"]["ignore"]
        raw["quantization_config"] = scheme(FP4, "nvfp4-pack-quantized", ignore=ignore)
    slices = tensor_slices(K3Config.from_dict(raw if model == "kimi-k3" else in_int4(raw)))
    size = sum(part.nbytes for part in stored_tensors(slices).values())
    assert size == pytest.approx(published, rel=1e-3)


@pytest.mark.parametrize(
    ("quantization", "name"),
    [
        ({"quant_method": "awq", "bits": 4}, "AutoAWQ's own layout"),
        ({"quant_method": "gptq", "bits": 4}, "AutoGPTQ's own layout"),
        ({"quant_method": "fp8"}, "fp8"),
        ({"load_in_4bit": True}, "bitsandbytes' layout"),
        ({"quant_method": "modelopt_mixed"}, "NVIDIA ModelOpt's layout"),
        ({"quant_algo": "NVFP4"}, "NVIDIA ModelOpt's layout"),
        ({"quant_method": "exl9"}, "another program's scheme (quant_method 'exl9')"),
        ({"group_size": 64, "bits": 2}, "MLX's format"),
        (scheme(FP4 | {"num_bits": 8}, "float-quantized"), "fp8 (compressed-tensors' 'float-q"),
        (scheme(INT4 | {"num_bits": 8}), "int8 (compressed-tensors' 'pack-quantized')"),
        (scheme(format="marlin-24"), "int4 (compressed-tensors' 'marlin-24')"),
        (scheme(INT4 | {"group_size": 96}), "int4 in groups of 96"),
        (scheme(INT4 | {"strategy": "block"}), "int4 with the 'block' strategy"),
        (scheme(sparsity_config={"format": "sparse-bitmask"}), "compressed-tensors' sparse-bit"),
        (
            scheme(
                transform_config={
                    "config_groups": {"u": {"type": "hadamard", "apply": [{"location": "input"}]}}
                }
            ),
            "a rotated basis (the hadamard transform)",
        ),
    ],
)
def test_another_scheme_is_refused_by_name(quantization, name):
    with pytest.raises(K3Error, match=f"are in {re.escape(name)}.*{ADVICE}"):
        config_with(quantization)


@pytest.mark.parametrize(
    ("quantization", "message"),
    [
        (scheme(ignore="lm_head"), "ignore must be a list of names"),
        (scheme(targets=["re:(oops"]), r"targets holds 're:\(oops', which is not a regular"),
        (scheme(INT4 | {"symmetric": "yes"}), "symmetric must be true or false"),
        (scheme(FP4), "type is 'float', but only 'int'"),
        ({"quant_method": "compressed-tensors", "format": "pack-quantized"}, "groups is missing"),
        (scheme(transform_config={"config_groups": {"u": {"apply": ["x"]}}}), "a rotated basis"),
    ],
)
def test_a_bad_field_is_named(quantization, message):
    with pytest.raises(K3Error, match=message):
        config_with(quantization)


@pytest.mark.parametrize(
    ("tensor", "name"),
    [
        ("model.layers.1.mlp.switch_mlp.up_proj.weight", "MLX's format"),
        ("model.layers.1.mlp.experts.0.w1.weight_scale_2", "NVIDIA ModelOpt's layout"),
    ],
)
def test_a_foreign_checkpoint_with_a_plain_config_is_known_by_its_tensors(tmp_path, tensor, name):
    with pytest.raises(K3Error, match=f"are in {name} .it holds {tensor}.*{ADVICE}"):
        open_checkpoint(checkpoints.write(tmp_path, tensors={tensor: torch.ones(1)}))


def test_gguf_is_refused_as_a_file_a_folder_or_a_hub_name(tmp_path):
    file = checkpoints.write_gguf(tmp_path / "Q4" / "model-00001-of-00009.gguf")
    for model in (file, file.parent, tmp_path, "unsloth/Kimi-K3-GGUF", "a/Kimi-K3-GGUF:Q4_K_M"):
        for refuse in (locate, refuse_kimi_gguf):
            with pytest.raises(K3Error, match=f"are in GGUF, llama.cpp's format, {ADVICE}"):
                refuse(str(model))
    # A host may serve another model's, and a GGUF beside the safetensors does no harm.
    refuse_kimi_gguf(str(checkpoints.write_gguf(tmp_path / "llama.gguf", "llama")))
    assert locate(checkpoints.write(tmp_path)) == tmp_path


def test_another_scheme_on_the_hub_is_refused_before_its_weights_are_fetched(tmp_path, monkeypatch):
    raw = checkpoints.read_config() | {"quantization": {"bits": 4}}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    asked = []

    def download(name, allow_patterns, **_):
        asked.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    with pytest.raises(K3Error, match="MLX's format"):
        locate_readable("someone/Kimi-K3-mlx")
    assert "config.json" in asked
    assert "*.safetensors" not in asked


def test_scales_for_an_fp8_cache_are_set_aside_if_the_config_has_them(tmp_path):
    def add_scales(scheme, config, tensors):
        config["kv_cache_scheme"] = scheme
        tensors |= {f"model.layers.3.self_attn.{n}_scale": torch.ones(1) for n in "kv"}

    fp8 = {"type": "float", "num_bits": 8, "strategy": "tensor"}
    assert open_checkpoint(
        edited("linear-nvfp4", tmp_path / "a", partial(add_scales, fp8))
    ).slices()
    assert (
        "fp8 cache are not used" in config_with(scheme(kv_cache_scheme=fp8)).quantization.describe()
    )
    with pytest.raises(K3Error, match=r"holds .*k_scale"):
        open_checkpoint(edited("linear-nvfp4", tmp_path / "b", partial(add_scales, None)))


EXPERT = "model.layers.1.block_sparse_moe.experts.2.up_proj"


def unpack_one_expert(_, tensors):
    for part in ("packed", "scale", "shape"):
        del tensors[f"{EXPERT}.weight_{part}"]
    tensors[f"{EXPERT}.weight"] = torch.ones(128, 64)


def set_weights(**fields):
    return lambda config, _: config["config_groups"]["group_0"]["weights"].update(fields)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("linear-gptq", set_weights(group_size=64), r"shape \[128, 2\], but .* for \[128, 1\]"),
        ("linear-gptq", set_weights(symmetric=False), "lacks tensor .*weight_zero_point"),
        ("linear-gptq", unpack_one_expert, "experts.2.w3.weight is not packed, but .* is int4"),
        ("linear-gptq-reordered", set_weights(symmetric=True), "holds tensor .*weight_zero_point"),
        ("linear-gptq-reordered", set_weights(actorder=None), "holds tensor .*weight_g_idx"),
        (
            "linear-gptq-reordered",
            lambda _, tensors: tensors[f"{EXPERT}.weight_g_idx"][5:6].fill_(2),
            "experts.2.w3.weight has a g_idx from 0 to 2, but only 2 groups",
        ),
    ],
)
def test_files_that_do_not_fit_their_scheme_are_refused(tmp_path, name, change, message):
    def read_all(checkpoint):
        return [checkpoint.read(name, part) for name, part in checkpoint.slices().items()]

    with pytest.raises(K3Error, match=message):
        read_all(open_checkpoint(edited(name, tmp_path, change)))


def test_experts_are_not_split_inside_a_group():
    config = config_with(scheme(INT4 | {"group_size": 64}))
    check_degrees(config, 2, expert_groups=2)
    with pytest.raises(K3Error, match=r"in multiples of 64.*size in \[1\], or expert parallelism"):
        check_degrees(config, 2)


@pytest.mark.parametrize("part", ["weight_zero_point", "weight_g_idx", "weight_scale"])
def test_c5_every_part_of_a_weight_is_in_the_caches_keys(tmp_path, part):
    def change(_, tensors):
        tensors[f"{EXPERT}.{part}"] = tensors[f"{EXPERT}.{part}"].flip(0)

    name = "linear-gptq-reordered"
    same = shutil.copytree(WRITTEN / name, tmp_path / "same")
    other = edited(name, tmp_path / "other", change)
    assert fingerprint(same) == fingerprint(WRITTEN / name) != fingerprint(other)


COUNTS = list(map(len, quantized.KEPT))


@pytest.mark.parametrize(
    "counts",
    [
        COUNTS,
        [None, *COUNTS[1:], 8],
        COUNTS[1:],
        {str(layer): count for layer, count in enumerate(COUNTS) if 0 < count < 8},
    ],
    ids=["every layer", "a draft layer too", "the layers with experts", "those that were pruned"],
)
def test_the_spellings_of_experts_per_layer(counts):
    config = K3Config.from_dict(checkpoints.read_config(n_routed_experts_per_layer=counts))
    assert config.moe_at(0) is None
    assert [config.moe_at(layer).experts for layer in range(1, 9)] == COUNTS[1:]
    outside = checkpoints.read_config() | {"n_routed_experts_per_layer": counts}
    assert K3Config.from_dict(outside) == config


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        (COUNTS[2:], "must list a count for each of the 9 layers or of the 8"),
        ({"0": 4}, "must list a count"),
        ([0, 2, *COUNTS[2:]], "gives layer 1 2 experts, but a token needs 3"),
        ([0, "5", *COUNTS[2:]], "gives layer 1 '5' experts"),
        ([0, 6, *COUNTS[2:]], "lacks tensor .*layers.1.block_sparse_moe.experts.5"),
    ],
)
def test_wrong_counts_of_experts_are_refused(tmp_path, counts, message):
    with pytest.raises(K3Error, match=message):
        open_checkpoint(quantized.pruned(tmp_path, counts))


def test_every_rank_gets_some_of_a_pruned_layers_experts():
    for count in range(32, 897, 7):
        shares = [GroupRank(rank, 32).share_of(count) for rank in range(32)]
        assert [expert for share in shares for expert in share] == list(range(count))
        assert len(shares[0]) == max(map(len, shares)) <= min(map(len, shares)) + 1
    config = K3Config.from_dict(checkpoints.read_config(n_routed_experts_per_layer=COUNTS))
    check_degrees(config, 2, 2)
    with pytest.raises(K3Error, match="at most the 3 experts of the most pruned layer"):
        check_degrees(config, 4, 4)
