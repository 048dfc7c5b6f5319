"""Times the real kernels on made-up weights of a model's widths, so it needs no checkpoint."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import median
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from k3_kernels.experts import Expert
from k3_kernels.formats import COLUMN_UNIT, Format, Matrix
from k3_kernels.kernel_set import KernelSet
from k3_kernels.linear.rounded import ROUNDINGS, Rounded
from k3_kernels.pages import prefer_huge_pages
from k3_plugin.model.config import K3Config
from k3_plugin.serving.numerics import Numerics
from k3_plugin.system.machine import available_bytes

Kind = Literal["bf16", "int8", "int4"] | Format

# A product is no more efficient with more tokens than this.
MANY_TOKENS = 256
# A sample must be far larger than the CPU's caches, which grow with its cores.
_SAMPLE_BYTES, _SAMPLE_BYTES_A_THREAD = 2**28, 2**24
# The share of their rated bandwidth that memory modules give to long reads.
_BANDWIDTH_SHARE = 0.75
_RUNS = 3
# A narrow model's sample would otherwise have millions of rows, and time the writing of its output.
_TALLEST = 32


class Product(NamedTuple):
    """Weights of one kind, multiplied by some tokens."""

    kind: Kind
    weights: float
    tokens: int
    is_expert: bool = False


class Rates(Protocol):
    def seconds(self, product: Product, numerics: Numerics) -> float: ...

    def attention_seconds(self, multiplications: float) -> float: ...


@dataclass(frozen=True, eq=False)
class MeasuredRates:
    """This machine's speed, on some of its threads."""

    config: K3Config
    kernels: KernelSet
    dtype: torch.dtype
    threads: int

    def seconds(self, product: Product, numerics: Numerics) -> float:
        tokens = min(product.tokens, MANY_TOKENS)
        if product.is_expert:
            # Only int4 changes how experts run.
            if numerics.projections != "int4":
                numerics = replace(numerics, projections="exact")
            each = self._expert_seconds(product.kind, tokens, numerics)
        else:
            exact = replace(numerics, projections="exact")
            each = self._dense_seconds(product.kind, tokens, exact, self.dtype)
        return product.weights * each * product.tokens / tokens

    def attention_seconds(self, multiplications: float) -> float:
        """Attention works in fp32, whatever instructions the CPU has for narrower types."""
        each = self._dense_seconds("bf16", MANY_TOKENS, Numerics(), torch.float32)
        return multiplications * each / MANY_TOKENS

    @cache  # noqa: B019, as the command makes only one of these
    def _dense_seconds(
        self, kind: Kind, tokens: int, numerics: Numerics, dtype: torch.dtype
    ) -> float:
        columns = _whole_groups(self.config.hidden_size)
        rows = min(max(self._sample_weights(kind, tokens) // columns, 1), _TALLEST * columns)
        weight, x = _weight(kind, rows, columns, huge=True), _inputs(tokens, columns, dtype)
        return (
            self._time(partial(numerics.kernels(self.kernels).linear, x, weight)) / rows / columns
        )

    @cache  # noqa: B019
    def _expert_seconds(self, kind: Kind, tokens: int, numerics: Numerics) -> float:
        config, kernels = self.config, numerics.kernels(self.kernels)
        assert config.moe
        width = _whole_groups(config.moe.latent_size or config.hidden_size)
        inner = _whole_groups(config.moe.inner_size)
        count = self._sample_weights(kind, tokens) // (3 * width * inner)
        count = min(max(count, 1), config.moe.experts)

        def matrix(rows: int, columns: int) -> Matrix:
            weight = _weight(kind, rows, columns, huge=False)
            return weight if isinstance(weight, Matrix) else Matrix(weight)  # type: ignore[arg-type]

        shapes = (inner, width), (inner, width), (width, inner)
        experts = [Expert(*(matrix(*shape) for shape in shapes)) for _ in range(count)]
        packed = kernels.pack_experts(experts, torch.device("cpu"))
        x, ids = _inputs(tokens, width, self.dtype), torch.arange(count).int().repeat(tokens, 1)
        run = partial(kernels.run_experts, x, packed, ids, torch.ones(ids.shape), config.activation)
        return self._time(run) / (3 * count * width * inner)

    def _sample_weights(self, kind: Kind, tokens: int) -> int:
        """With many tokens the arithmetic decides, and a smaller sample shows that as well."""
        size = min(_SAMPLE_BYTES + self.threads * _SAMPLE_BYTES_A_THREAD, available_bytes() // 4)
        return int(size / _bytes_a_weight(kind) / max(tokens / 4, 1))

    def _time(self, run: Callable[[], object]) -> float:
        def once() -> float:
            start = time.perf_counter()
            run()
            return time.perf_counter() - start

        with _threads(self.threads):
            run()
            return median(once() for _ in range(_RUNS))


class ScaledRates(NamedTuple):
    """Another machine's speed, if each of its cores is like one of this machine's."""

    one_core: Rates
    cores: int
    bandwidth: int  # as rated, in bytes a second

    def seconds(self, product: Product, numerics: Numerics) -> float:
        size = product.weights * _bytes_a_weight(product.kind)
        reading = size / self.bandwidth / _BANDWIDTH_SHARE
        return max(self.one_core.seconds(product, numerics) / self.cores, reading)

    def attention_seconds(self, multiplications: float) -> float:
        return self.one_core.attention_seconds(multiplications) / self.cores


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _bytes_a_weight(kind: Kind) -> float:
    side = 4096
    if kind == "bf16":
        return 2
    parts = kind.parts if isinstance(kind, Format) else ROUNDINGS[kind].arrays
    return sum(part.nbytes for part in parts(side, side).values()) / side**2


def _whole_groups(columns: int) -> int:
    return -(-columns // COLUMN_UNIT) * COLUMN_UNIT


def _inputs(tokens: int, columns: int, dtype: torch.dtype) -> Tensor:
    return torch.linspace(-1, 1, columns, dtype=dtype).repeat(tokens, 1)


def _weight(kind: Kind, rows: int, columns: int, huge: bool) -> Tensor | Matrix | Rounded:
    def filled(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        array = torch.empty(shape, dtype=dtype)
        if huge:
            prefer_huge_pages(array)
        return array.fill_(1 if dtype.is_floating_point else 120)  # which makes no denormal

    if kind == "bf16":
        return filled((rows, columns), torch.bfloat16)
    if isinstance(kind, Format):
        parts = kind.parts(rows, columns)
        stored = {name: filled(part.shape, part.dtypes[0]) for name, part in parts.items()}
        stored["g_idx"] = torch.zeros(columns, dtype=torch.int32)  # which must name a group
        return kind.view(stored.__getitem__, range(rows), range(columns))
    arrays = ROUNDINGS[kind].arrays(rows, columns).values()
    return ROUNDINGS[kind].weight(*(filled(*array) for array in arrays), columns)
