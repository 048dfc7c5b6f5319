import os
import sys
from importlib.util import find_spec

import pytest
import torch

from k3_kernels.kernel_set import load_kernels
from tests.interpreter import speed_up_interpreter
from tests.races import check_every_launch

pytest.register_assert_rewrite("tests.hosts", "tests.kernels.checks")

GPU = torch.cuda.is_available()
if not GPU:
    # Triton reads this when a kernel is defined.
    os.environ.setdefault("TRITON_INTERPRET", "1")
    if find_spec("triton"):
        speed_up_interpreter()
        check_every_launch()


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


@pytest.fixture(scope="session", autouse=True)
def _keep_rounded_weights_out_of_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("K3_ROUNDED_DIR", str(tmp_path_factory.mktemp("rounded")))
        yield


def is_exhaustive(item):
    """Says whether only `make test-all` runs this case."""
    if item.get_closest_marker("exhaustive"):
        return True
    marks = list(item.iter_markers("exhaustive_with"))
    if item.get_closest_marker("triton"):
        marks += item.iter_markers("exhaustive_on_triton")
    return any(
        all(item.callspec.params[name] == value for name, value in mark.kwargs.items())
        for mark in marks
    )


def pytest_collection_modifyitems(config, items):
    if os.environ.get("K3_TEST_EXHAUSTIVE") != "1":
        config.hook.pytest_deselected(items=list(filter(is_exhaustive, items)))
        items[:] = [item for item in items if not is_exhaustive(item)]

    # Workers take files in this order. With the long ones first, both end at about the same time.
    with_hosts = {
        item.path for item in items if any(map(item.get_closest_marker, ("vllm", "sglang")))
    }
    items.sort(key=lambda item: item.path not in with_hosts)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A failure shows the log of each server that the test shared."""
    report = yield
    if report.failed and (hosts := sys.modules.get("tests.hosts.process")):
        report.sections += [
            ("Captured log of a child", child.excerpt) for child in hosts.Watched.running
        ]
    return report
