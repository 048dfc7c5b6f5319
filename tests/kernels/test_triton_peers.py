"""Other projects' kernels as independent oracles, called just as the benchmark calls them."""

import pytest
import torch

from tests.kernels.checks import assert_close

pytest.importorskip("triton")

from benchmarks.gpu.peers import MissingPeerError
from benchmarks.gpu.suite import tiny_cases

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("kernel_name", ["triton"])
@pytest.mark.parametrize(
    ("op", "index", "peer"),
    [
        ("attn_res", 0, "vLLM"),
        ("attn_res", 0, "SGLang"),
        ("kda", 1, "vLLM core"),
        ("mla", 0, "torch SDPA"),
        ("mla", 1, "torch SDPA"),
    ],
)
def test_a_peer_agrees(device, op, index, peer):
    case = tiny_cases(device)[op][index]()
    try:
        trial = case.peers[peer]()
    except MissingPeerError as reason:
        pytest.skip(str(reason))
    expected = trial.finish(trial.run())
    assert_close(case.ours().run().flatten(), expected.flatten(), torch.float32)
