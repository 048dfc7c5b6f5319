"""Every interpreted test checks its launches for races. These show that the check finds one."""

import numpy as np
import pytest
import torch

from tests.races import AccessError, _first_clash

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.runtime.errors import InterpreterError  # noqa: E402

from tests.kernels.test_kda import Layer  # noqa: E402

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(not triton.knobs.runtime.interpret, reason="watches the interpreter"),
]


@triton.jit
def _move(target, source, READ_STEP: tl.constexpr, WRITE_STEP: tl.constexpr, WAITS: tl.constexpr):
    columns = tl.arange(0, 4)
    values = tl.load(source + tl.program_id(1) * READ_STEP + columns)
    if WAITS:
        tl.debug_barrier()
    tl.store(target + tl.program_id(1) * WRITE_STEP + 3 - columns, values)


def move(target, source, read_step=4, write_step=4, waits=True):
    steps = {"READ_STEP": read_step, "WRITE_STEP": write_step}
    _move[(1, 2)](target=target, source=source, **steps, WAITS=waits)


def test_programs_may_share_what_they_read_and_reuse_what_they_own():
    x, y = torch.arange(8.0), torch.empty(8)
    move(y, x, read_step=0, waits=False)
    move(x, x)
    assert (y.tolist(), x.tolist()) == ([3, 2, 1, 0] * 2, [3, 2, 1, 0, 7, 6, 5, 4])


def test_two_programs_that_write_one_element():
    with pytest.raises(AccessError, match=r"\(0, 1, 0\) writes .*target.* another program writes"):
        move(torch.empty(8), torch.zeros(8), write_step=3)


@pytest.mark.parametrize("reader", [0, 1], ids=["before the write", "after the write"])
def test_a_program_that_reads_what_another_writes(reader):
    x = torch.zeros(9)
    with pytest.raises(AccessError, match=rf"\(0, {reader}, 0\) reads .* another program writes"):
        move(x[reader:], x[1 - reader :])


def test_a_read_that_meets_a_write_of_another_width():
    x = torch.zeros(8, dtype=torch.int32)
    with pytest.raises(AccessError, match="another program writes"):
        move(x, x.view(torch.uint8)[13:], read_step=8)  # its fourth byte is the other's first


def test_a_missing_barrier():
    x = torch.zeros(8)
    with pytest.raises(AccessError, match="no barrier"):
        move(x, x, waits=False)


def test_a_read_past_the_end():
    with pytest.raises(InterpreterError, match="reads outside its tensors"):
        move(torch.empty(8), torch.zeros(7))


@pytest.mark.parametrize("kernel_name", ["triton"])
def test_a_race_planted_in_a_real_kernel(kernels, device):
    """One sequence's snapshot goes to the slot that another sequence is using."""
    layer = Layer(kernels, device, torch.float32, heads=1)
    parts = [(layer.tokens(1), 0, 1, slot) for slot in (0, 1)]
    with pytest.raises(AccessError, match=r"In _decode, .* another program writes"):
        layer.step(parts, [(1, 1), (0, 2)])


def test_the_search_agrees_with_a_comparison_of_every_pair():
    rng, outcomes = np.random.default_rng(0), set()
    for _ in range(500):
        starts = rng.integers(40, size=6)
        ends, owners = starts + rng.integers(1, 9, size=6), rng.integers(2, size=6)
        writes = np.append(True, rng.random(5) < 0.4)
        meet = (starts[:, None] < ends) & (starts < ends[:, None])
        clashing = (meet & writes & (owners[:, None] != owners)).any(1)
        found = _first_clash(starts, ends, writes, owners)
        assert not clashing.any() if found is None else clashing[found]
        outcomes.add(found is None)
    assert outcomes == {False, True}
