import pytest

from tests.checkpoints import WIDE, golden
from tests.hosts.engine import Engine
from tests.vllm import plugins

pytestmark = pytest.mark.vllm


def test_triton_kernels_under_the_gpu_model_runner(tmp_path):
    env = plugins.install_platform(tmp_path, "interpreted_gpu") | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "K3_KERNELS": "triton",
    }
    cases = [golden(WIDE)[0], golden(WIDE)[1], golden(WIDE)[3]]
    extra = {"max_model_len": 256, "max_num_seqs": 4, "kv_cache_memory_bytes": 1 << 25}
    with Engine("vllm", WIDE, env, chunk=256, extra=extra) as engine:
        engine.assert_served_by_plugin("triton")
        engine.forget()
        cold = engine.generate([case.prompt for case in cases], 3)
        warm = engine.generate([cases[2].prompt], 3)
        (facts,) = engine.call("on_workers", method="graph_facts")

    for case, answer in zip([*cases, cases[2]], cold + warm, strict=True):
        assert answer.tokens == case.tokens[:3]
        assert answer.logprobs == pytest.approx(case.logprobs[:3], abs=1e-3)
    assert warm[0].cached == 192
    assert facts["gpu_runner"]
    assert facts["support"] == ["UNIFORM_SINGLE_TOKEN_DECODE"]
    # A graph replays the addresses that it captured, so every decode must use the same ones.
    first, *later = facts["decode_addresses"]
    assert len(later) >= 3
    assert all(addresses == first for addresses in later)
