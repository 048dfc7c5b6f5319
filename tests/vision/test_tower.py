"""The tower against the outputs of Moonshot's code, and checkpoints that cannot see."""

import json

import pytest
import torch
from safetensors.torch import load_file

from demo import MODEL as DEMO
from k3_plugin import K3Error
from k3_plugin.chat.image_slots import frame_images
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.errors import RequestError
from k3_plugin.model.vision_config import VisionConfig
from k3_plugin.serving.vision import vision_problem
from tests import checkpoints
from tests.checkpoints import TINY
from tests.reference_data import reference_file
from tests.vision.reference import Seer

GOLDEN, IMAGE = load_file(TINY / "golden.safetensors"), TINY / "image.png"
FC0 = "vision_tower.encoder.blocks.1.mlp.fc0.weight"


def test_golden_features(kernel_name, device):
    features = Seer(TINY, kernel_name, device=device).features(IMAGE)
    torch.testing.assert_close(features.cpu(), GOLDEN["image_features"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_golden_logits(kernels):
    logits = Seer(TINY, kernels).logits(GOLDEN["image_input_ids"].tolist(), [IMAGE])
    torch.testing.assert_close(logits, GOLDEN["image_logits"], atol=2e-4, rtol=0)


def test_bf16_stays_near():
    features, expected = Seer(TINY, "cpu", torch.bfloat16).features(IMAGE), GOLDEN["image_features"]
    assert features.dtype == torch.bfloat16
    assert (features - expected).norm() < 0.02 * expected.norm()


def test_the_released_tower_has_the_tensors_that_we_read():
    raw = json.loads(reference_file("kimi-k3/config.json").read_text())
    listed = json.loads(reference_file("kimi-k3/tensors.json").read_text())["tensors"]
    assert VisionConfig.from_dict(raw).tensor_shapes() == {
        name.format(layer=layer): tuple(entry["shape"])
        for name, entry in listed.items()
        if name.startswith(("vision_tower", "mm_projector"))
        for layer in range(27)
    }


def test_a_checkpoint_that_cannot_see_says_why(tmp_path):
    config, tensors = checkpoints.read_config(TINY), checkpoints.read_tensors(TINY)
    assert vision_problem(TINY, config) is None
    assert "vision_config is missing" in vision_problem(TINY, config | {"vision_config": None})
    other = config | {"vision_config": config["vision_config"] | {"norm_type": "layernorm"}}
    assert "norm_type is 'layernorm'" in vision_problem(TINY, other)
    del tensors[FC0]
    assert FC0 in vision_problem(checkpoints.write(tmp_path, config, tensors, shards=2), config)


def test_a_misshapen_tensor_is_refused(tmp_path):
    tensors = checkpoints.read_tensors(TINY)
    tensors[FC0] = tensors[FC0].T.contiguous()
    with pytest.raises(K3Error, match=r"fc0.weight in .* has shape \[32, 64\]"):
        Seer(checkpoints.write(tmp_path, checkpoints.read_config(TINY), tensors))
    assert "has shape [32, 64]" in vision_problem(tmp_path, checkpoints.read_config(TINY))


def test_every_way_to_mark_an_image_gives_one_prompt():
    vocabulary = Vocabulary.load(DEMO)
    pad = vocabulary.marker_ids["<|media_pad|>"]
    framed = "<|media_begin|>image 640x1<|media_content|><|media_pad|><|media_end|>"
    before, after = vocabulary.encode("See "), vocabulary.encode(".")
    expected = before + vocabulary.encode(framed, markers=True) + after
    for mark in ("<|media_pad|>", "<|kimi_image_placeholder|>", framed):
        prompt = before + vocabulary.encode(mark, markers=True) + after
        assert frame_images(prompt, [(640, 1)], pad, vocabulary) == expected
        with pytest.raises(RequestError, match=r"has 2 image\(s\), but its prompt has 1 place"):
            frame_images(prompt, [(640, 1)] * 2, pad, vocabulary)
