"""How experts reach a GPU, and what they take there, at K3's shapes."""

import pytest
import torch

from k3_kernels.experts import Expert, Matrix
from k3_kernels.formats.mxfp4 import MXFP4

pytest.importorskip("triton")

from k3_kernels.experts.triton_loading import BATCH_BYTES
from tests.fake_gpu import DEVICE, fake_gpu

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="fakes a GPU where there is none"),
]


def stored_expert(width, inner):
    def matrix(rows, columns):
        parts = (torch.zeros(rows, columns // n, dtype=torch.uint8) for n in (2, 32))
        return Matrix(*parts, MXFP4)

    return Expert(matrix(inner, width), matrix(inner, width), matrix(width, inner))


def stored_bytes(experts):
    return sum(part.nbytes for expert in experts for m in expert for part in m.tensors())


@pytest.mark.parametrize("ranks", [8, 16, 32])
def test_experts_take_only_their_stored_bytes(ranks):
    experts = [stored_expert(3584, 3072 // ranks)] * 2
    with fake_gpu() as gpu:
        packed = gpu.kernels().pack_experts(experts, DEVICE)
        assert gpu.held == stored_bytes(experts)
        del packed


def test_a_layer_is_loaded_in_a_few_pinned_copies():
    experts = [stored_expert(3584, 3072 // 32)] * 448
    with fake_gpu() as gpu:
        peak = gpu.peak_of(lambda: gpu.kernels().pack_experts(experts, DEVICE))
    assert len(gpu.transfers) <= 12
    assert all(copy.pinned and not copy.waits for copy in gpu.transfers)
    assert sum(copy.size for copy in gpu.transfers) == stored_bytes(experts)
    assert peak < stored_bytes(experts) + 5 * BATCH_BYTES
