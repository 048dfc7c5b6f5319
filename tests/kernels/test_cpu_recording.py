"""A recording, played on new inputs, gives the bits that the function itself gives."""

import pytest
import torch

from k3_kernels.kernel_set import load_kernels
from k3_kernels.mla import MlaCache
from k3_kernels.recording import Recording, in_python
from k3_kernels.sequences import Sequences

pytestmark = pytest.mark.cpu_kernels


@pytest.fixture
def cpu():
    return load_kernels("cpu", torch.device("cpu"))


def check_plays(function, x):
    recording = Recording()
    with recording.record():
        out = function(x)
    for _ in range(3):
        assert torch.equal(out, function(x))
        x.normal_()
        recording.play()
    return recording


@pytest.mark.parametrize("threads", [1, 2, 7])
def test_launches_are_played_from_cpp(cpu, set_threads, threads):
    set_threads(threads)
    weights = [(torch.randn(rows, 1024) / 32).bfloat16() for rows in (1024, 36, 1024)]

    def function(x):
        narrow = cpu.linear(cpu.linear(x, weights[0]), weights[1], torch.float32)
        return torch.cat([narrow.to(x.dtype), x + cpu.linear(x, weights[2])], dim=1)

    recording = check_plays(function, torch.randn(16, 1024).bfloat16())
    assert (recording.launches, recording.python_calls) == (7, 0)


@pytest.mark.parametrize("width", [1, 255, 700])
def test_sums_and_casts_round_as_torch_does(isa_kernels, dtype, width):
    def function(x):
        zeros = x.new_zeros(x.shape, dtype=torch.float32)
        return torch.cat([x + x.flip(1), (x.float() + zeros).to(torch.bfloat16)], dim=1)

    assert check_plays(function, torch.randn(3, width).to(dtype)).python_calls == 1  # the flip


def test_other_torch_calls_are_played_from_python():
    def function(x):
        y = x.new_empty(4, 3)
        y[:] = x[[3, 1, 2, 0]] + x[:1]
        return y.mul_(2).T.contiguous()

    assert check_plays(function, torch.randn(4, 3)).python_calls == 5


@pytest.mark.parametrize(
    "view",
    [lambda y: y.transpose(0, 1), lambda y: y.unsqueeze(0), lambda y: y.diagonal(), lambda y: y[:]],
)
def test_a_write_through_any_view_reaches_its_tensor(view):
    def function(x):
        view(y := x + x).mul_(3)
        return y

    assert check_plays(function, torch.randn(4, 3)).python_calls == 1


def test_an_index_that_is_read_from_a_tensor_spoils_the_recording():
    recording, x, row = Recording(), torch.ones(3, 2), torch.tensor(1)
    with recording.record():
        x[row, :]
    assert recording.spoiled_by == "an index from a tensor"


def test_a_marked_function_may_read_values():
    @in_python
    def largest_first(x):
        return x.roll(-int(x[:, 0].argmax()), 0)

    assert check_plays(lambda x: largest_first(x + x) + x, torch.randn(9, 2)).python_calls == 1


@pytest.mark.parametrize("read", ["tolist", "item", "__bool__", "numpy"])
def test_any_other_read_spoils_the_recording(read):
    recording, x = Recording(), torch.ones(1)
    with recording.record():
        getattr(x, read)()
    assert recording.spoiled_by == read
    with pytest.raises(RuntimeError, match=read):
        recording.play()


def test_a_result_that_changes_shape_is_not_broadcast():
    recording, x = Recording(), torch.ones(3)
    with recording.record():
        x.nonzero()
    x[1:] = 0
    with pytest.raises(RuntimeError, match="recorded with"):
        recording.play()


def test_memory_is_reused_only_once_no_view_holds_it():
    addresses = set()

    def function(x):
        early = (x + x)[:, 1:]
        for _ in range(93):
            x = in_python(torch.sin)(x + x)
            addresses.add(x.data_ptr())
        return early + x[:, 1:]

    recording = Recording()
    with recording.record():
        function(torch.randn(2, 8))
    assert len(addresses) <= 3
    check_plays(function, torch.randn(2, 8))


def test_a_play_checks_indices_again(cpu):
    cache = MlaCache(torch.zeros(2, 4, 8), torch.zeros(1, 1, dtype=torch.int32))
    arguments = torch.randn(1, 1, 4), torch.randn(1, 8), torch.randn(1, 8, 8), None
    recording, sequences = Recording(), Sequences.of([1], [0])
    with recording.record():
        cpu.mla(*arguments, cache, sequences)
    cache.page_table.fill_(2)
    with pytest.raises(ValueError, match="mla: the page of sequence 0 is 2"):
        recording.play()


def test_a_rank_renumbers_its_experts_without_python():
    ids = torch.randint(896, (3, 32), dtype=torch.int32)[:, ::2]
    with (recording := Recording()).record():
        own = ids - 448
    ids.random_(896)
    recording.play()
    assert own.equal(ids - 448)
    assert (recording.launches, recording.python_calls) == (1, 0)
