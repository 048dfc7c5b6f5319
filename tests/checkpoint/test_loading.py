"""Checkpoints as people really have them."""

import json
from pathlib import Path

import pytest
import torch

from k3_kernels.formats import Matrix
from k3_kernels.kernel_set import load_kernels
from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.model.config import K3Config
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import checkpoints
from tests.checkpoints import PREFIX, TINY

CASE = checkpoints.golden(TINY)[0]


def assert_golden(model):
    logits = extend(Caches(open_model(model, torch.float32, "cpu")), {0: CASE.prompt})[0]
    logprob, token = logits[-1].log_softmax(-1).max(-1)
    assert (token, float(logprob)) == (CASE.tokens[0], pytest.approx(CASE.logprobs[0], abs=2e-4))


@pytest.mark.parametrize("indexed", [True, False])
def test_many_shards(tmp_path, indexed):
    checkpoints.write(tmp_path, shards=5)
    (tmp_path / "._model-00001-of-000005.safetensors").write_bytes(b"macOS metadata")
    if not indexed:
        (tmp_path / "model.safetensors.index.json").unlink()
    assert_golden(tmp_path)


def test_byte_order_marks_and_crlf(tmp_path):
    checkpoints.write(tmp_path, shards=2)
    for path in tmp_path.glob("*.json"):
        checkpoints.resave_as_notepad(path)
    assert_golden(tmp_path)


def test_a_hub_name_whose_cache_is_symbolic_links(tmp_path, monkeypatch):
    from huggingface_hub import constants

    source = checkpoints.write(tmp_path / "source", shards=3)
    checkpoints.write_hub_cache(tmp_path / "hub", "example/tiny-k3", source)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_golden("example/tiny-k3")


def test_tensors_at_odd_addresses(tmp_path):
    path = checkpoints.write(tmp_path) / "model.safetensors"
    data = path.read_bytes()
    length = int.from_bytes(data[:8], "little")
    path.write_bytes(
        (length + 1).to_bytes(8, "little") + data[8 : 8 + length] + b" " + data[8 + length :]
    )
    assert_golden(tmp_path)


def test_fp32_and_fp16_weights(tmp_path):
    tensors = {
        name: tensor.float() if tensor.is_floating_point() else tensor
        for name, tensor in checkpoints.read_tensors().items()
    }
    tensors[f"{PREFIX}norm.weight"] = tensors[f"{PREFIX}norm.weight"].half()
    assert_golden(checkpoints.write(tmp_path, tensors=tensors))


def test_draft_layers_are_set_aside(tmp_path):
    tensors = checkpoints.read_tensors() | {f"{PREFIX}layers.9.eh_proj.weight": torch.ones(2, 2)}
    config = checkpoints.read_config(num_nextn_predict_layers=1)
    assert_golden(checkpoints.write(tmp_path, config, tensors))


def test_a_tied_head_is_the_embedding(tmp_path):
    tensors = checkpoints.read_tensors()
    del tensors["language_model.lm_head.weight"]
    folder = checkpoints.write(tmp_path, checkpoints.read_config(tie_word_embeddings=True), tensors)
    assert torch.equal(open_model(folder).head.weight, tensors[f"{PREFIX}embed_tokens.weight"])


def test_the_model_takes_every_planned_tensor_and_each_is_mapped(monkeypatch):
    config = K3Config.from_dict(json.loads((TINY / "config.json").read_text()))
    taken, read = {}, Checkpoint.read
    monkeypatch.setattr(
        Checkpoint, "read", lambda self, name, part: taken.setdefault(name, read(self, name, part))
    )
    cpu = torch.device("cpu")
    model = load_model(TINY, config, load_kernels("cpu", cpu), cpu, torch.float32)
    assert taken.keys() == tensor_slices(config).keys()

    if not Path("/proc/self/maps").exists():
        pytest.skip("needs /proc to see mappings")
    mappings = [
        range(*(int(edge, 16) for edge in line.split()[0].split("-")))
        for line in Path("/proc/self/maps").read_text().splitlines()
        if line.endswith("tiny-k3/model.safetensors") and line.split()[1] == "r--s"
    ]
    attention, feed_forward = model.layers[3]
    in_use = [model.embed.weight, model.head.weight, attention.kv_b, feed_forward.router]
    for weight in taken.values():
        in_use += weight.tensors() if isinstance(weight, Matrix) else [weight]
    for tensor in in_use:
        assert any(tensor.data_ptr() in mapping for mapping in mappings)
