import os
import sys
from importlib.util import find_spec

import pytest
import torch

from k3_kernels.kernel_set import load_kernels
from tests.interpreter import speed_up_interpreter

pytest.register_assert_rewrite("tests.hosts", "tests.kernels.checks")

GPU = torch.cuda.is_available()
if not GPU:
    # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    if find_spec("triton"):
        speed_up_interpreter()


@pytest.fixture(
    params=[
        "reference",
        pytest.param("cpu", marks=pytest.mark.cpu_kernels),
        pytest.param("triton", marks=pytest.mark.triton),
    ]
)
def kernel_name(request):
    return request.param


@pytest.fixture
def device(kernel_name):
    return torch.device("cuda" if GPU and kernel_name == "triton" else "cpu")


@pytest.fixture
def kernels(kernel_name, device):
    loaded = load_kernels(kernel_name, device)
    assert loaded.name == kernel_name
    return loaded


@pytest.fixture(params=[torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests marked `exhaustive`, unless `make test-all` asks for them."""
    if os.environ.get("K3_TEST_EXHAUSTIVE") == "1":
        return
    left_out = [item for item in items if item.get_closest_marker("exhaustive")]
    items[:] = [item for item in items if not item.get_closest_marker("exhaustive")]
    config.hook.pytest_deselected(items=left_out)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A failure shows the log of each server that the test shared."""
    report = yield
    if report.failed and (hosts := sys.modules.get("tests.hosts.process")):
        report.sections += [
            ("Captured log of a child", child.excerpt) for child in hosts.Watched.running
        ]
    return report
