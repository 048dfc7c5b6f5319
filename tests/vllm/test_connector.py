"""The tiered cache's vLLM side, where it differs from SGLang's."""

import json
from types import SimpleNamespace

import pytest
import torch

from k3_plugin import K3Error
from tests.checkpoints import TINY
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, tokens

pytestmark = pytest.mark.vllm


def test_the_connector_flag_alone_and_a_branch_point_across_restarts(tmp_path):
    """An offline engine finishes its writes as it exits, and the history may be transposed."""
    transfer = {
        "kv_connector": "K3Connector",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"dir": str(tmp_path)},
    }
    prompts = [tokens(200, 1) + tokens(150, seed) for seed in (2, 3, 4)]
    cached = []
    for layout, asked in (("DS", prompts[:1]), ("SD", prompts)):
        env = {"VLLM_SSM_CONV_STATE_LAYOUT": layout, "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
        with Engine("vllm", TINY, env, extra={"kv_transfer_config": transfer}) as engine:
            for prompt in asked:
                answers = engine.generate([prompt])
                assert_right(TINY, [prompt], answers)
                cached.append(answers[0].cached)
                engine.forget()
            engine.finish()
    assert cached == [0, 320, 0, 192]


def test_c1_a_block_of_several_kernel_pages():
    blocks = pytest.importorskip("k3_vllm.offload.blocks")
    rows = torch.arange(5 * 128 * 7.0).view(5, 128, 7)
    for kernel_page in (16, 64, 128):
        assert torch.equal(blocks.as_blocks(rows.view(-1, 1, kernel_page, 7), 128), rows)
    for unknown in (rows, rows.view(-1, 2, 32, 7), rows.view(-1, 1, 32, 7)[::2]):
        with pytest.raises(K3Error, match="does not know this host's cache layout"):
            blocks.as_blocks(unknown, 128)


def test_each_image_enters_the_keys_at_its_own_page():
    scheduler = pytest.importorskip("k3_vllm.offload.scheduler")
    from vllm.multimodal.inputs import PlaceholderRange

    def extras(*images, settings=b""):
        features = [
            SimpleNamespace(identifier=name, mm_position=PlaceholderRange(at, 9))
            for name, at in images
        ]
        return scheduler.image_extras(features, settings)

    assert extras(("cat", 70), ("dog", 200)).keys() == {1, 3}
    variants = [
        extras(("cat", 70)),
        extras(("dog", 70)),
        extras(("cat", 71)),
        extras(("cat", 70), settings=b"x"),
    ]
    assert len({variant[1] for variant in variants}) == 4


def test_our_state_has_the_shape_of_vllms_own_k3():
    pytest.importorskip("vllm")
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator

    from k3_plugin.model.config import K3Config
    from k3_plugin.model.step import kda_slot_shapes

    config = K3Config.from_dict(json.loads((TINY / "config.json").read_text()))
    assert kda_slot_shapes(config, 2) == MambaStateShapeCalculator.kda_state_shape(2, 4, 16)
