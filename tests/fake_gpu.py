"""A GPU that computes nothing, for running the code that only a GPU reaches.

Its tensors are torch's fake ones, which have a shape and a device but no values. Tensors on the CPU
stay real. A kernel's launch is checked and recorded, and does not run.
"""

import weakref
from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensorMode,
    unset_fake_temporarily,
)
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from k3_kernels import triton_runtime
from k3_kernels.kernel_set import load_kernels

# Not GPU 0, which is where a tensor lands if its index was lost.
DEVICE = torch.device("cuda", 3)

aten = torch.ops.aten


class MisplacedError(AssertionError):
    """A tensor is on the CPU, or on another rank's GPU."""


class SynchronisedError(AssertionError):
    """The CPU would have to wait for the GPU."""


class Launch(NamedTuple):
    kernel: str
    grid: tuple[int, ...]
    arguments: dict


class Transfer(NamedTuple):
    to_gpu: bool
    size: int
    pinned: bool
    waits: bool


class FakeGpu(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches, self.transfers = [], []
        self.held = self.peak = 0  # bytes
        self._counted, self._pinned = weakref.WeakSet(), weakref.WeakSet()

    def kernels(self):
        return load_kernels("triton", DEVICE)

    def launched(self, kernel):
        return [launch for launch in self.launches if launch.kernel == kernel]

    def peak_of(self, run):
        """Returns the most memory that `run` takes, beyond what was held before it."""
        before = self.peak = self.held
        run()
        return self.peak - before

    @contextmanager
    def capturing(self):
        """Refuses any copy to or from the CPU, as a CUDA graph would not repeat it."""
        before = len(self.transfers)
        yield
        if copies := self.transfers[before:]:
            raise SynchronisedError(f"a captured step made these copies: {copies}")

    def launcher(self, kernel, grid):
        def launch(**arguments):
            for name, argument in arguments.items():
                _check_placement(f"{kernel.__name__}'s {name}", _tensors(argument))
            # Holding on to a tensor would count as memory in use.
            constants = {name: x for name, x in arguments.items() if not _tensors(x)}
            self.launches.append(Launch(kernel.__name__, grid, constants))

        return launch

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op.namespace == "k3":  # its fake implementation would skip the launches
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op is torch.ops.prim.device.default:
            return op(*args, **kwargs)
        if op.overloadpacket is aten.to:  # in inference mode it arrives whole
            with self:
                return op.decompose(*args, **kwargs)

        inputs = _tensors((args, kwargs))
        devices = [x.device for x in inputs] + [kwargs.get("device") or torch.device("cpu")]
        if all(device.type != "cuda" for device in devices):
            return self._on_cpu(op, args, kwargs)
        if op in (aten._to_copy.default, aten.copy_.default):
            out = self._copy(op, args, kwargs)
        else:
            _check_placement(op, [x for x in inputs if x.is_cuda or x.dim() > 0])
            try:
                out = op(*args, **kwargs)
            except (DataDependentOutputException, DynamicOutputShapeException):
                raise SynchronisedError(f"{op} reads a value back from the GPU") from None
        for tensor in _tensors(out):
            if tensor.is_cuda:
                _check_placement(op, [tensor])
                self._count(tensor.untyped_storage())
        return out

    def _on_cpu(self, op, args, kwargs):
        pins = kwargs.pop("pin_memory", False)
        with unset_fake_temporarily():
            out = op(*args, **kwargs)
        if pins:
            self._pinned.add(out.untyped_storage())
        return out

    def _copy(self, op, args, kwargs):
        if op is aten.copy_.default:
            target, source, *rest = args
            waits = not any(rest)
        else:
            source, waits = args[0], not kwargs.get("non_blocking")
            place = {
                name: kwargs.get(name) or getattr(source, name) for name in ("device", "dtype")
            }
            if source.is_cuda and place["device"].type == "cuda":
                return op(*args, **kwargs)
            with self if place["device"].type == "cuda" else unset_fake_temporarily():
                target = torch.empty(source.shape, **place)
        if source.is_cuda != target.is_cuda:
            host = target if source.is_cuda else source
            pinned = host.untyped_storage() in self._pinned
            self.transfers.append(Transfer(target.is_cuda, host.nbytes, pinned, waits))
        assert torch.broadcast_shapes(source.shape, target.shape) == target.shape
        return target

    def _count(self, storage):
        if storage not in self._counted:
            self._counted.add(storage)
            self.held += storage.nbytes()
            self.peak = max(self.peak, self.held)
            weakref.finalize(storage, self._release, storage.nbytes())

    def _release(self, size):
        self.held -= size


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _check_placement(user, tensors):
    for tensor in tensors:
        if tensor.device != DEVICE:
            raise MisplacedError(f"{user} has a tensor on {tensor.device}, and not on {DEVICE}")


@contextmanager
def fake_gpu():
    gpu = FakeGpu()
    with ExitStack() as stack:
        for patch in (
            mock.patch.object(triton.KernelInterface, "__getitem__", lambda *a: gpu.launcher(*a)),
            mock.patch.object(triton_runtime, "describe", return_value="a fake GPU"),
            FakeTensorMode(allow_non_fake_inputs=True),
            gpu,
        ):
            stack.enter_context(patch)
        yield gpu
