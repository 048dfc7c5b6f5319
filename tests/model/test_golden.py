"""The whole model, with no host, against outputs of Moonshot's own code."""

import pytest
import torch
from safetensors.torch import load_file

from k3_plugin.standalone import Caches, extend, open_model
from tests import checkpoints
from tests.checkpoints import TINY, WIDE


@pytest.fixture
def load(kernel_name, device):
    def open_on_these_kernels(folder, dtype=torch.float32):
        model = open_model(folder, dtype, kernel_name, device)
        assert model.kernels.name == kernel_name
        return model

    return open_on_these_kernels


def test_tiny_logits_and_state(load):
    expected = load_file(TINY / "golden.safetensors")
    caches = Caches(load(TINY))
    logits = extend(caches, {0: expected["input_ids"].tolist()})[0]
    torch.testing.assert_close(logits.cpu(), expected["logits"], atol=2e-4, rtol=0)
    state = caches.state[0][0].cpu()
    torch.testing.assert_close(state, expected["kda_state_layer0_vk"], atol=2e-4, rtol=0)


def test_wide_generates_its_golden_tokens_in_one_batch(load):
    cases = dict(enumerate(checkpoints.golden(WIDE)))
    caches = Caches(load(WIDE), slots=len(cases))
    feed = {slot: case.prompt for slot, case in cases.items()}
    for position in range(12):
        for slot, logits in extend(caches, feed).items():
            logprob, token = logits[-1].log_softmax(-1).max(-1)
            assert token == cases[slot].tokens[position]
            assert float(logprob) == pytest.approx(cases[slot].logprobs[position], abs=2e-4)
            feed[slot] = [int(token)]
