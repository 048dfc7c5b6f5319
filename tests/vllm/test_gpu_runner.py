import pytest

from tests import checkpoints
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, tokens
from tests.vllm import plugins

pytestmark = pytest.mark.vllm


def test_triton_kernels_under_the_gpu_model_runner(tmp_path):
    env = plugins.install_platform(tmp_path, "interpreted_gpu") | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "K3_KERNELS": "triton",
    }
    config = checkpoints.read_config(num_hidden_layers=2, attn_res_block_size=1)
    config["text_config"]["linear_attn_config"].update(kda_layers=[1], full_attn_layers=[2])
    folder = checkpoints.write(tmp_path / "model", config)
    prompts = [tokens(1, 1), tokens(150, 2)]  # the second takes a snapshot inside its prefill
    extra = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 22}
    with Engine("vllm", folder, env, chunk=256, extra=extra) as engine:
        engine.assert_served_by_plugin("triton")
        engine.forget()
        cold, warm = engine.generate(prompts, 3), engine.generate(prompts[1:], 3)
        (facts,) = engine.call("on_workers", method="graph_facts")

    assert_right(folder, prompts + prompts[1:], cold + warm)
    assert warm[0].cached == 144
    assert facts["gpu_runner"]
    assert facts["support"] == ["UNIFORM_SINGLE_TOKEN_DECODE"]
    # A graph replays the addresses that it captured, so every decode must use the same ones.
    first, *later = facts["decode_addresses"]
    assert len(later) >= 3
    assert all(addresses == first for addresses in later)
