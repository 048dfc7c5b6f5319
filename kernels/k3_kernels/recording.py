"""Records what a function does on a CPU, so that it can be done again with almost no Python.

As with a CUDA graph, playing a recording repeats the same calls on the same addresses. So a caller
keeps the tensors that it recorded with, and copies new inputs into them. Calls are of these kinds:

    a launch of a C++ op                  is played from C++, with its neighbours
    +, cat, zeros or a cast of matrices   becomes such a launch, and so does `ids - first`
    a view, or `empty`                    needs no playing
    any other torch call, or `in_python`  is played from Python
    a read of a tensor's values           spoils the recording, as the function may branch on them
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from itertools import groupby
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from k3_kernels.cpu_runtime import FLOATS, Launch, Launches, launch, launch_observer

Params = ParamSpec("Params")
Result = TypeVar("Result", Tensor, None)

_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
# `__get__` stands for every property.
_DESCRIPTIONS = {"__get__", "__len__", "data_ptr", "dim", "element_size", "is_contiguous", "numel"}
_DESCRIPTIONS |= {"size", "stride", "untyped_storage"}
# The views that return several tensors, and those that may return their argument itself.
_VIEWS = {"chunk", "contiguous", "flatten", "float", "split", "to", "unbind"}


def in_python(function: Callable[Params, Result]) -> Callable[Params, Result]:
    """Has a recording call `function` anew at each play, without looking inside it.

    Its result must keep its shape from one play to the next.
    """

    @wraps(function)
    def call(*args: Params.args, **kwargs: Params.kwargs) -> Any:
        if isinstance(recorder := launch_observer.get(), _Recorder):
            return recorder.call_in_python(function, args, kwargs)
        return function(*args, **kwargs)

    return call


class Recording:
    def __init__(self) -> None:
        self.spoiled_by: str | None = None  # the call that read a tensor's values
        self.launches = self.python_calls = 0
        self._parts: list[Callable[[], None]] = []
        self._pool = _Pool()

    @contextmanager
    def record(self) -> Iterator[None]:
        """Runs the block as usual, and records it."""
        with _Recorder(self._pool) as recorder, _observed_by(recorder):
            yield
        self.spoiled_by = recorder.spoiled_by
        for are_launches, group in groupby(recorder.calls, lambda call: isinstance(call, Launch)):
            calls: list[Any] = list(group)
            if are_launches:
                self.launches += len(calls)
                self._parts.append(Launches(calls).play)
            else:
                self.python_calls += len(calls)
                self._parts += calls

    def play(self) -> None:
        if self.spoiled_by:
            raise RuntimeError(f"a recording that used {self.spoiled_by} cannot be played")
        for part in self._parts:
            part()


class _Recorder(TorchFunctionMode):
    def __init__(self, pool: "_Pool") -> None:
        super().__init__()
        self.calls: list[Launch | Callable[[], None]] = []
        self.spoiled_by: str | None = None
        self._pool = pool

    def __call__(self, launched: Launch) -> None:
        self.calls.append(launched)

    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
        result = func(*args, **kwargs)
        if name in _DESCRIPTIONS or launch_observer.get() is not self:
            return result
        if name == "__getitem__" and _holds_a_number(args[1]):
            self.spoiled_by = self.spoiled_by or "an index from a tensor"
        if getattr(func, "namespace", None) == "k3" or _is_view(name, result, args):
            return result
        if name in _ALLOCATIONS:
            return self._pool.like(result)
        if (terms := _terms(name, args, kwargs, result)) is not None:
            out, start = self._pool.like(result), 0
            for width, a, b in terms:
                launch("add", out[:, start : start + width], a, b)
                start += width
            return out
        if name == "sub" and not kwargs and _renumbers(*args):
            launch("renumber", out := self._pool.like(result), *args)
            return out
        return self._repeat(func, args, kwargs, result)

    def call_in_python(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        with _observed_by(None):
            return self._repeat(function, args, kwargs, function(*args, **kwargs))

    def _repeat(
        self,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        result: Any,
    ) -> Any:
        call = partial(function, *self._pool.without_leases(args), **kwargs)
        if result is None:
            self.calls.append(call)
        elif isinstance(result, Tensor):
            if not any(result is argument for argument in args):
                result = self._pool.like(result).copy_(result)
            self.calls.append(partial(_call_into, self._pool.without_leases(result), call))
        else:
            self.spoiled_by = self.spoiled_by or function.__name__
        return result


class _Pool:
    """Lends out memory, and takes it back once the tensor and all its views are gone.

    So the layers of a recorded model share their buffers, which then stay in the CPU's cache.
    """

    def __init__(self) -> None:
        self._buffers: dict[int, Tensor] = {}  # by address
        self._free: dict[int, list[Tensor]] = defaultdict(list)  # by size

    def like(self, tensor: Tensor) -> Tensor:
        if not tensor.nbytes:
            return tensor
        free = self._free[tensor.nbytes]
        buffer = free.pop() if free else tensor.new_empty(tensor.nbytes, dtype=torch.uint8)
        self._buffers[buffer.data_ptr()] = buffer
        lease = buffer.numpy()
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease).view(tensor.dtype).view(tensor.shape)

    def without_leases(self, value: Any) -> Any:
        """Replaces lent tensors with views that leave their memory free to be reused."""
        if type(value) in (list, tuple):
            return type(value)(map(self.without_leases, value))
        if isinstance(value, Tensor) and _address(value) in self._buffers:
            buffer = self._buffers[_address(value)].view(value.dtype)
            return buffer.as_strided(value.shape, value.stride(), value.storage_offset())
        return value


@contextmanager
def _observed_by(recorder: _Recorder | None) -> Iterator[None]:
    token = launch_observer.set(recorder)
    try:
        yield
    finally:
        launch_observer.reset(token)


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _is_view(name: str, result: Any, args: Sequence[Any]) -> bool:
    if not isinstance(result, Tensor):
        return name in _VIEWS
    if not args or not isinstance(source := args[0], Tensor):
        return False
    # A change in place returns its argument too.
    return _address(result) == _address(source) and (result is not source or name in _VIEWS)


def _holds_a_number(index: Any) -> bool:
    """Torch reads a tensor with no dimensions as a plain number, and then returns a view."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(isinstance(part, Tensor) and not part.dim() for part in parts)


def _terms(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any
) -> list[tuple[int, Tensor | None, Tensor | None]] | None:
    """Spells a torch call as sums of up to two matrices, each for a run of the result's columns."""
    if not _is_matrix(result) or "out" in kwargs:
        return None
    width = result.shape[1]
    if name in ("zeros", "new_zeros"):
        return [(width, None, None)]
    if name in ("to", "float") and _is_matrix(args[0]):
        return [(width, args[0], None)]
    if name == "add" and not kwargs and all(map(_is_matrix, args)):
        return [(width, args[0], args[1])] if args[0].shape == args[1].shape else None
    if name == "cat" and kwargs == {"dim": 1} and all(map(_is_matrix, args[0])):
        return [(part.shape[1], part, None) for part in args[0]]
    return None


def _renumbers(ids: Tensor, first: Any) -> bool:
    return ids.dim() == 2 and ids.dtype == torch.int32 and isinstance(first, int)


def _is_matrix(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dim() == 2 and x.dtype in FLOATS and x.stride(1) == 1


def _call_into(out: Tensor, call: Callable[[], Tensor]) -> None:
    if (result := call()).shape != out.shape:
        raise RuntimeError(f"{call} gave {result.shape}, but was recorded with {out.shape}")
    out.copy_(result)
