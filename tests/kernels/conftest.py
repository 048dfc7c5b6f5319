import pytest
import torch

from k3_kernels import cpu_runtime
from k3_kernels.kernel_set import load_kernels


@pytest.fixture(params=cpu_runtime.ISA_NAMES)
def isa_kernels(request, monkeypatch):
    """The CPU kernels, forced to each instruction set in turn."""
    if request.param not in cpu_runtime.supported_isas():
        pytest.skip(f"this CPU has no {request.param}")
    monkeypatch.setenv("K3_CPU_ISA", request.param)
    loaded = load_kernels("cpu", torch.device("cpu"))
    assert loaded.description.startswith(f"cpu ({request.param},")
    return loaded


@pytest.fixture
def onednn_is_faster(monkeypatch):
    """As on a CPU whose bf16 instructions only torch uses."""
    plain = {n: s for n, s in cpu_runtime._instruction_sets().items() if n != "avx512bf16"}
    monkeypatch.delenv("K3_CPU_ISA", raising=False)
    monkeypatch.setattr(cpu_runtime, "_instruction_sets", lambda: plain)
    monkeypatch.setattr(cpu_runtime, "_has_bf16_products", lambda: True)


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
