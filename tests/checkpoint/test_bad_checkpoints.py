"""Each fault stops loading with a message that names the file, tensor or field, and a remedy."""

import contextlib
import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from k3_plugin import K3Error
from k3_plugin.checkpoint.shard import Shard
from k3_plugin.model.config import K3Config
from k3_plugin.serving.standalone import open_model
from tests import checkpoints
from tests.checkpoints import PREFIX

SHARD = "model-00002-of-000003.safetensors"
INDEX = "model.safetensors.index.json"
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1523000\n"


def refusal(folder):
    with pytest.raises(K3Error) as error:
        open_model(folder, kernels="reference")
    return str(error.value)


@pytest.mark.parametrize("indexed", [True, False])
@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda data: None, "is missing. Download it again."),
        (lambda data: data[:-1], "is cut off: it has"),
        (lambda data: data[:500], "is cut off: it ends inside its header"),
        (lambda data: b"", "is cut off"),
        (lambda data: LFS_POINTER, "is a Git LFS pointer, not weights. Run `git lfs pull`"),
        (lambda data: b"<!DOCTYPE html><title>403</title>", "is not a safetensors file"),
        (lambda data: bytes(len(data)), "has a damaged header"),
    ],
)
def test_a_bad_shard(tmp_path, indexed, damage, expected):
    path = checkpoints.write(tmp_path, shards=3) / SHARD
    if not indexed:
        (tmp_path / INDEX).unlink()
    data = damage(path.read_bytes())
    path.unlink() if data is None else path.write_bytes(data)
    assert f"{path} {expected}" in refusal(tmp_path)


def test_a_link_whose_blob_is_gone(tmp_path):
    source = checkpoints.write(tmp_path / "source", shards=3)
    snapshot = checkpoints.write_hub_cache(tmp_path / "hub", "a/b", source)
    (snapshot / SHARD).resolve().unlink()
    assert f"{SHARD} is a link to a file that is missing" in refusal(snapshot)


def test_no_weights(tmp_path):
    (checkpoints.write(tmp_path) / "model.safetensors").unlink()
    assert f"{tmp_path} holds no .safetensors file" in refusal(tmp_path)


def test_no_such_folder(tmp_path):
    assert f"{tmp_path / 'typo'} is not a folder" in refusal(tmp_path / "typo")


@pytest.mark.parametrize(
    ("index", "expected"),
    [
        ('{"weight_map": {"a": ', "is not valid JSON"),
        ("{}", "has no usable weight_map"),
        ('{"weight_map": {"a": "../b"}}', "names ../b, outside its folder"),
        (json.dumps({"weight_map": {"ghost": SHARD}}), f"{SHARD} lacks tensor ghost"),
    ],
)
def test_a_bad_index(tmp_path, index, expected):
    (checkpoints.write(tmp_path, shards=3) / INDEX).write_text(index)
    assert expected in refusal(tmp_path)


EXPERT = f"{PREFIX}layers.2.block_sparse_moe.experts.7.w2.weight_scale"
PROJECTION = f"{PREFIX}layers.3.self_attn.o_proj.weight"


@pytest.mark.parametrize(
    ("name", "tensor", "expected"),
    [
        (EXPERT, None, "lacks tensor"),
        ("language_model.lm_head.weight", None, "lacks tensor"),
        (PROJECTION, torch.ones(64, 63), "has shape [64, 63], but config.json calls for [64, 64]"),
        (PROJECTION, torch.ones(64, 64).to(torch.float8_e4m3fn), "has dtype F8_E4M3"),
        (EXPERT, torch.ones(32, 2), "has dtype F32, but must be U8"),
        (f"{PREFIX}layers.0.self_attn.A_log", torch.ones(3), "has shape [3]"),
        (f"{PREFIX}layers.3.self_attn.o_proj.bias", torch.ones(64), "has no place"),
    ],
)
def test_a_bad_tensor(tmp_path, name, tensor, expected):
    tensors = checkpoints.read_tensors() | {name: tensor}
    kept = {key: value for key, value in tensors.items() if value is not None}
    message = refusal(checkpoints.write(tmp_path, tensors=kept))
    assert name in message
    assert expected in message


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("linear_attn_config.kda_layers", [1, 2, 3, 4, 5, 6, 7], "overlap: layers [4]"),
        ("linear_attn_config.kda_layers", [1, 2, 3, 6, 7], "leave a gap: layer 5"),
        ("linear_attn_config.kda_layers", [0, 1, 2, 4, 5, 6], "holds [0], but layers count from 1"),
        ("linear_attn_config.gate_lower_bound", 5, "must be a number below 0"),
        ("quantization_config.config_groups.group_0.weights.group_size", 16, "is 16, but only 32"),
        ("hidden_size", "64", "must be a whole number"),
        ("kv_lora_rank", None, "is missing"),
        ("hidden_act", "gelu", "is 'gelu'"),
        ("mla_use_nope", False, "is False"),
        ("num_experts_per_token", 9, "chooses among 8 experts"),
        ("moe_intermediate_size", 48, "must be a multiple of 32"),
        ("dsa_config", [2048], "must be an object"),
    ],
)
def test_a_bad_field(field, value, expected):
    config = checkpoints.read_config()
    *path, last = field.split(".")
    section = config["text_config"]
    for name in path:
        section = section[name]
    section[last] = value
    with pytest.raises(K3Error, match="Correct the field") as error:
        K3Config.from_dict(config)
    assert f"config.json: text_config.{field} " in str(error.value)
    assert expected in str(error.value)


def test_fp16_activations_are_refused():
    with pytest.raises(K3Error, match=r"cannot run in float16\. Pass --dtype bfloat16"):
        open_model(checkpoints.TINY, torch.float16)


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(position=st.integers(0, 140), byte=st.sampled_from(b'019-.,:"[]{}eF\x00\xff'))
def test_any_damage_to_a_header_is_refused_or_harmless(tmp_path_factory, position, byte):
    from safetensors.torch import save

    data = bytearray(save({"a": torch.ones(2, 3), "b": torch.ones(5, dtype=torch.bfloat16)}))
    data[position] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(data)
    with contextlib.suppress(K3Error):
        for entry in Shard(path).entries.values():
            assert 8 <= entry.start <= entry.end <= len(data)
