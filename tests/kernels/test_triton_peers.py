"""Other projects' kernels as independent oracles, called just as the benchmark calls them."""

import pytest
import torch

from tests.kernels.checks import assert_close

pytest.importorskip("triton")

from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.peers import MissingPeerError, vllm
from benchmarks.gpu.report import report
from benchmarks.gpu.suite import tiny_cases

pytestmark = pytest.mark.triton


@pytest.mark.parametrize("kernel_name", ["triton"])
@pytest.mark.parametrize(
    ("op", "index", "peer"),
    [
        ("attn_res", 0, "vLLM"),
        ("attn_res", 0, "SGLang"),
        ("kda", 1, "vLLM core"),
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


def test_the_report_gives_rates_and_names_absent_and_wrong_peers(capsys):
    def ours():
        return torch.ones(3)

    peers = {"wrong": lambda: Trial(lambda: -ours()), "absent": lambda: vllm("no_such_kernel")}
    case = Case("case", lambda: Trial(ours), peers, bytes_moved=10**9)
    assert not report(case, lambda run, in_graph: 1e-3 if run is ours else 3e-3, bandwidth=2e12)
    our_line, wrong, absent = capsys.readouterr().out.splitlines()[2:]
    assert "1000 GB/s ( 50% of a copy)" in our_line
    assert "ours is 3.00x as fast" in wrong
    assert "DISAGREES" in wrong
    assert "missing" in absent
