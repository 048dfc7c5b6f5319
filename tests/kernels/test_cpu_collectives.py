"""Adding up and gathering through shared memory, among real processes."""

import os
import pickle
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from k3_kernels import cpu_runtime
from k3_kernels.collectives.cpu import BOX_BYTES, SharedGroup, create_memory
from tests.ranks import run_ranks

pytestmark = [
    pytest.mark.cpu_kernels,
    pytest.mark.skipif(sys.platform != "linux", reason="ranks share memory only on Linux"),
]


def join(rank, ranks, barrier, folder, box_bytes=BOX_BYTES, spin_seconds=0.0, **settings):
    if rank == 0:
        (folder / "address").write_bytes(pickle.dumps(create_memory(ranks, box_bytes)))
    barrier.wait()
    address = pickle.loads((folder / "address").read_bytes())
    group = SharedGroup(address, rank, ranks, spin_seconds, **settings)
    barrier.wait()
    return group


def draw(ranks, rows, columns, dtype):
    """Every rank's tensor. Their sizes differ so much that another order gives other bits."""
    generator = torch.Generator().manual_seed(rows * columns)
    terms = torch.randn(ranks, rows, columns, generator=generator)
    return (terms * 4 ** torch.randint(10, terms.shape, generator=generator)).to(dtype)


def with_nan_around(x):
    padded = torch.full((len(x), x.shape[1] + 4), torch.nan, dtype=x.dtype)
    padded[:, 1:-3] = x
    return padded[:, 1:-3]


def exchange(rank, ranks, barrier, folder, box_bytes, shapes):
    group = join(rank, ranks, barrier, folder, box_bytes)
    for turn, isa in enumerate(cpu_runtime.supported_isas()):
        os.environ["K3_CPU_ISA"] = isa
        torch.set_num_threads(1 + (rank + turn) % 2)
        for dtype in (torch.float32, torch.bfloat16):
            for rows, columns in shapes:
                terms = draw(ranks, rows, columns, dtype)
                first, *others = terms.float()
                total = group.all_reduce(with_nan_around(terms[rank]))
                assert total.equal(sum(others, first).to(dtype))

                most = -(-columns // ranks)
                own = with_nan_around(terms[0][:, rank * most : (rank + 1) * most])
                assert group.gather_columns(own, columns).equal(terms[0])
            assert group.gather_columns(terms[rank]).equal(torch.cat(list(terms), dim=1))


@pytest.mark.parametrize(
    ("ranks", "box_bytes", "shapes"),
    [
        (2, 4096, [(0, 8), (1, 1), (1, 7168), (33, 1001), (5, 37)]),
        (3, 2**18 + 4096, [(1, 7168), (41, 3587), (2, 2)]),  # large pieces take two rounds
        (12, 4096, [(3, 700), (2, 13)]),
        pytest.param(8, BOX_BYTES, [(300, 7168), (1, 9)], marks=pytest.mark.exhaustive),
    ],
)
def test_m10_every_rank_gets_the_sum_in_rank_order(tmp_path, ranks, box_bytes, shapes):
    assert run_ranks(ranks, exchange, tmp_path, box_bytes, shapes) == [0] * ranks


def race(rank, ranks, barrier, folder):
    group = join(rank, ranks, barrier, folder, spin_seconds=1e-5)
    x = torch.empty(1, 300)
    for turn in range(1500):
        if turn % 500 == rank:
            time.sleep(0.01)
        assert group.all_reduce(x.fill_(turn + rank)).eq(ranks * turn + 3).all()


def test_a_fast_rank_never_overwrites_what_a_slow_one_reads(tmp_path):
    assert run_ranks(3, race, tmp_path) == [0] * 3


def wait_for_the_first(rank, ranks, barrier, folder):
    before = set(Path("/dev/shm").glob("k3*"))
    group = join(rank, ranks, barrier, folder, spin_seconds=0.001)
    group.all_reduce(x := torch.ones(1, 4))
    if rank == 0:
        time.sleep(0.5)
    started = time.thread_time()
    assert group.all_reduce(x).eq(2).all()
    assert time.thread_time() - started < 0.1
    assert set(Path("/dev/shm").glob("k3*")) == before
    assert "/memfd:k3-ranks (deleted)" in Path("/proc/self/maps").read_text()


def test_a_long_wait_takes_no_core_and_the_memory_has_no_name(tmp_path):
    assert run_ranks(2, wait_for_the_first, tmp_path) == [0, 0]


def lose_a_rank(rank, ranks, barrier, folder, fate, lost, message):
    patience = {"patience_seconds": 0.3} if fate == "hangs" else {}
    group, x = join(rank, ranks, barrier, folder, **patience), torch.ones(2, 8)
    if not patience:  # a busy machine could outlast it
        group.all_reduce(x)
    if rank != lost:
        with pytest.raises(RuntimeError, match=f"all_reduce: .*{message}"):
            group.all_reduce(x)
        with pytest.raises(RuntimeError, match="this rank has left"):
            group.all_reduce(x)
    elif fate == "dies":
        if os.fork() == 0:  # a child that outlives it is no sign of life
            barrier.wait()
            os._exit(0)
        os.kill(os.getpid(), signal.SIGKILL)
    elif fate == "fails":
        group.leave()
    elif fate == "strays":
        with pytest.raises(RuntimeError, match="out of step"):
            group.all_reduce(x.view(4, 4))
    barrier.wait()


@pytest.mark.parametrize(
    ("fate", "lost", "message"),
    [
        ("dies", 0, "rank 0 has died"),
        ("dies", 2, "rank 2 has died"),  # and stays a zombie until the others have ended
        ("fails", 0, "rank 0 has left after an error"),
        ("strays", 1, "rank 1 is out of step"),
        ("hangs", 1, "(did not come|has left)"),
    ],
)
def test_a_lost_rank_is_an_error_on_every_other(tmp_path, fate, lost, message):
    expected = [-signal.SIGKILL * (fate == "dies" and rank == lost) for rank in range(3)]
    assert run_ranks(3, lose_a_rank, tmp_path, fate, lost, message) == expected


def test_what_cannot_be_exchanged_is_refused_before_any_wait():
    address = create_memory(2)
    with pytest.raises(OSError, match="different machines"):
        SharedGroup(address._replace(system="another"), 1, 2)
    group = SharedGroup(address, 0, 2)
    with pytest.raises(ValueError, match=r"x is torch\.int64"):
        group.all_reduce(torch.ones(1, 4, dtype=torch.int64))
    with pytest.raises(ValueError, match=r"must have \[any, 4\]"):
        group.gather_columns(torch.ones(1, 3), 7)
