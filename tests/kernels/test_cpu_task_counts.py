"""At K3's widths, one token gives each large op enough tasks for a server's threads."""

import pytest
import torch

from k3_kernels.cpu_runtime import take_task_counts
from k3_kernels.experts import Expert, Matrix
from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kernel_set import load_kernels
from k3_kernels.linear.cpu import linears
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from tests.kernels.test_experts import SITU

pytestmark = pytest.mark.cpu_kernels

CPU = torch.device("cpu")
THREADS, ENOUGH = 128, 0.75


@pytest.fixture
def cpu():
    return load_kernels("cpu", CPU)


@pytest.fixture(params=[1, 2], ids="tp{}".format)
def ranks(request):
    return request.param


@pytest.fixture
def busy_shares(ranks, set_threads):
    """Runs an op, and gives the share of a rank's threads that each round of tasks keeps busy."""

    def run(op, *arguments):
        set_threads(threads := THREADS // ranks)
        take_task_counts()
        op(*arguments)
        set_threads(1)
        return [count / (count + -count % threads) for count in take_task_counts()]

    return run


def weight(rows, columns):
    return torch.zeros(columns, dtype=torch.bfloat16).expand(rows, -1)


@pytest.mark.parametrize("length", [768, 1_000, 5_700, 34_000])
def test_mla(cpu, busy_shares, ranks, length):
    heads, table = 96 // ranks, torch.zeros(1, 600, dtype=torch.int32)
    query, kv_b = torch.zeros(1, heads, 192), weight(256, 512).expand(heads, -1, -1)
    step = MlaCache(torch.zeros(1, 64, 576), table), Sequences.of([1], [length - 1])
    fold, _transpose, *others = busy_shares(cpu.mla, query, torch.zeros(1, 576), kv_b, None, *step)
    assert min(fold, *others) >= ENOUGH


@pytest.mark.parametrize(
    ("rows", "columns"),
    [
        ([12288, 12288, 12288, 12288, 128, 96], 7168),  # KDA's inputs
        ([12288], 128),  # its decay
        ([1536, 576, 12288], 7168),  # MLA's inputs
        ([7168], 12288),  # the output of either
        ([896], 7168),  # the router
        ([3584], 7168),  # the experts' latent
    ],
)
def test_projections(busy_shares, ranks, rows, columns):
    weights = [weight(count // ranks, columns) for count in rows]
    _pack, products = busy_shares(linears, torch.zeros(1, columns), weights)
    assert products >= ENOUGH


def test_kda(cpu, busy_shares, ranks):
    heads, width = 96 // ranks, 12288 // ranks
    x, slots = torch.zeros(1, width), torch.zeros(1, dtype=torch.int32)
    inputs = KdaInputs(x, x, x, x, x[:, :heads], x)
    weights = KdaWeights(torch.zeros(4, 3 * width), x[0, :heads], x[0], x[0, :128], -5.0, 1e-5)
    cache = KdaCache(torch.zeros(1, 3, 3 * width), torch.zeros(1, heads, 128, 128), slots)
    assert min(busy_shares(cpu.kda, inputs, weights, cache, Sequences.of([1], [9]))) >= ENOUGH


def test_experts(cpu, busy_shares, ranks):
    inner, ids = 3072 // ranks, torch.arange(16, dtype=torch.int32)[None]
    expert = Expert(*map(Matrix, (weight(inner, 3584), weight(inner, 3584), weight(3584, inner))))
    arguments = torch.zeros(1, 3584), cpu.pack_experts([expert] * 16, CPU), ids, ids.float(), SITU
    _pack, up, _pack, down = busy_shares(cpu.run_experts, *arguments)
    assert min(up, down) >= ENOUGH
