"""Time each CPU kernel at K3's real shapes, beside torch and the limits of this machine.

    python benchmarks/cpu_ops.py [--threads N] [--no-torch] [--deterministic] [linear experts ...]

A row's roofline is the time that its bytes take at the measured read bandwidth, or its arithmetic
at the measured peak, whichever is longer. Every figure is the best of several calls.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.attn_res import Sites
from k3_kernels.cpu_options import deterministic, integer_experts, quantize
from k3_kernels.experts import Expert, Matrix
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kernel_set import KernelSet, load_kernels
from k3_kernels.linear import Weight
from k3_kernels.linear.reference import linear as reference_linear
from k3_kernels.linear.rounded import Width
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from k3_plugin.cli.bench.limits import Limits

CPU = torch.device("cpu")
WIDTH, HEADS, HEAD_SIZE = 7168, 96, 128
SITU = Activation(4.0, 25.0)
# A model reads gigabytes between two uses of a weight, so calls rotate over this much data.
UNCACHED_BYTES = 2**30


@dataclass(frozen=True)
class Case:
    label: str
    bytes_moved: float
    flops: float
    run: Callable[[KernelSet], object]


def filled(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Random values that repeat after a million, as drawing a gigabyte takes seconds."""
    size, period = math.prod(shape), 1_000_003
    pattern = torch.randint(256, (period,)) if dtype == torch.uint8 else torch.randn(period)
    return pattern.to(dtype).repeat(-(-size // period))[:size].view(shape)


def rotating(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Iterator[Tensor]:
    copies = -(-UNCACHED_BYTES // (math.prod(shape) * dtype.itemsize))
    return cycle(filled(copies, *shape, dtype=dtype))


def linear_cases() -> Iterator[Case]:
    def run(x: Tensor, weights: Iterator[Tensor], kernels: KernelSet) -> Tensor:
        return kernels.linear(x, next(weights))

    for outputs, inputs in [(12288, WIDTH), (WIDTH, 33792), (18432, 1536)]:
        weights, size = rotating(outputs, inputs), outputs * inputs
        for tokens in (1, 2, 4, 5, 8, 16, 32, 256):
            call = partial(run, filled(tokens, inputs), weights)
            yield Case(f"{outputs} × {inputs}, T={tokens}", 2 * size, 2 * size * tokens, call)


def rounded_cases(width: Width) -> Iterator[Case]:
    weight = quantize(load_kernels("cpu", CPU), filled(12288, WIDTH), width)
    size, arrays = 12288 * WIDTH, weight[:-1]
    nbytes = sum(array.nbytes for array in arrays)
    copies = range(-(-UNCACHED_BYTES // nbytes))
    weights = cycle([weight._make([*map(Tensor.clone, arrays), WIDTH]) for _ in copies])

    def run(x: Tensor, kernels: KernelSet) -> Tensor:
        return kernels.linear(x, next(weights))

    for tokens in (1, 2, 4, 8, 16, 32, 256):
        call = partial(run, filled(tokens, WIDTH))
        yield Case(f"12288 × {WIDTH}, T={tokens}", nbytes, 2 * size * tokens, call)


def integer_experts_cases() -> Iterator[Case]:
    for case in experts_cases():
        yield replace(case, run=lambda kernels, run=case.run: run(integer_experts(kernels)))


def experts_cases() -> Iterator[Case]:
    width, inner, count, top_k = 3584, 3072, 64, 16

    def matrix(rows: int, columns: int) -> Matrix:
        scales = torch.randint(119, 122, (rows, columns // 32), dtype=torch.uint8)
        return Matrix(filled(rows, columns // 2, dtype=torch.uint8), scales, MXFP4)

    shapes = [(inner, width), (inner, width), (width, inner)]
    experts = [Expert(*(matrix(*shape) for shape in shapes)) for _ in range(count)]
    packed: dict[str, object] = {}

    def run(x: Tensor, ids: Iterator[Tensor], kernels: KernelSet) -> Tensor:
        if kernels.name not in packed:
            packed[kernels.name] = kernels.pack_experts(experts, CPU)
        weights = torch.full((len(x), top_k), 1 / top_k)
        return kernels.run_experts(x, packed[kernels.name], next(ids), weights, SITU)

    size = 3 * width * inner
    for tokens in (1, 2, 3, 4, 8, 16, 32, 128):
        ids = cycle(part.expand(tokens, -1) for part in torch.arange(count).int().split(top_k))
        call = partial(run, filled(tokens, width), ids)
        label = f"{top_k} in MXFP4, T={tokens} each"
        yield Case(label, top_k * size * 17 / 32, 2 * top_k * size * tokens, call)


def attn_res_cases() -> Iterator[Case]:
    count = 24  # the sites of one block, which all see the same bank

    def run(sites: Sites, states: Iterator[Tensor], kernels: KernelSet) -> None:
        state = next(states)
        stream = kernels.residual_stream(sites, state[0], state[2:].transpose(0, 1))
        for site in range(count):
            stream.mix(site, state[1])

    queries, norm_weights = torch.randn(count, WIDTH) / 85, torch.ones(count, WIDTH)
    for tokens, banked in [(1, 4), (512, 1), (512, 4), (512, 8)]:
        sites = Sites(queries, norm_weights, (False,) * count, 1e-5, banked)
        call = partial(run, sites, rotating(banked + 2, tokens, WIDTH))
        size = count * tokens * WIDTH  # the bytes are those of one pass for each site
        label = f"{count} sites on {banked}, T={tokens}"
        yield Case(label, 2 * size * (banked + 4), 6 * size * (banked + 1), call)


def kda_cases() -> Iterator[Case]:
    width, state_size = HEADS * HEAD_SIZE, HEADS * HEAD_SIZE**2
    conv, bias = torch.randn(4, 3 * width) / 2, torch.randn(width) - 3.5
    weights = KdaWeights(conv, torch.zeros(HEADS), bias, torch.ones(HEAD_SIZE), -5.0, 1e-5)
    states = rotating(8, HEADS, HEAD_SIZE, HEAD_SIZE, dtype=torch.float32)
    history = filled(8, 3, 3 * width)

    def run(inputs: KdaInputs, sequences: Sequences, kernels: KernelSet) -> Tensor:
        cache = KdaCache(history, next(states), torch.arange(len(sequences.lengths)).int())
        return kernels.kda(inputs, weights, cache, sequences)

    for rows, new in [(1, 1), (8, 1), (1, 256)]:
        inputs = KdaInputs(*(filled(rows * new, size) for size in [width] * 4 + [HEADS, width]))
        call = partial(run, inputs, Sequences.of([new] * rows, [9] * rows))
        moved = rows * (8 * state_size + 12 * new * width)
        yield Case(f"B={rows}, T={new} each", moved, 7 * rows * new * state_size, call)


def mla_cases() -> Iterator[Case]:
    rank, rope, page_size = 512, 64, 128
    maps, map_size = rotating(HEADS, 2 * HEAD_SIZE, rank), HEADS * 2 * HEAD_SIZE * rank

    def run(inputs: list[Tensor], cache: MlaCache, batch: Sequences, kernels: KernelSet) -> Tensor:
        query, latent, gate = inputs
        return kernels.mla(query, latent, next(maps), gate, cache, batch)

    steps = [(1, 1, 256), (8, 1, 2048), (1, 256, 256), (1, 1, 32768)]
    for rows, new, length, fp8 in [*((*step, False) for step in steps), (*steps[-1], True)]:
        dtype = torch.float8_e4m3fn if fp8 else torch.bfloat16
        table = torch.randperm(rows * length // page_size).int().view(rows, -1)
        cache = MlaCache(filled(table.numel(), page_size, rank + rope, dtype=dtype), table)
        shapes = [(HEADS, HEAD_SIZE + rope), (rank + rope,), (HEADS * HEAD_SIZE,)]
        inputs = [filled(rows * new, *shape) / 8 for shape in shapes]
        call = partial(run, inputs, cache, Sequences.of([new] * rows, [length - new] * rows))
        keys = length - (new - 1) / 2
        flops = 2 * rows * new * (map_size + HEADS * keys * (2 * rank + rope))
        label = f"B={rows}, T={new} of {length}" + ", fp8" * fp8
        yield Case(label, 2 * map_size + cache.pages.nbytes, flops, call)


def rms_norm_cases() -> Iterator[Case]:
    inputs, weight = rotating(2048, 3584), torch.ones(3584)
    yield Case("2048 × 3584", 4 * 2048 * 3584, 0, lambda k: k.rms_norm(next(inputs), weight, 1e-5))


def activate_cases() -> Iterator[Case]:
    gates, up = rotating(256, 33792), filled(256, 33792)
    yield Case("256 × 33792", 3 * up.nbytes, 0, lambda k: k.activate(next(gates), up, SITU))


CASES = {
    "linear": linear_cases,
    "int8": partial(rounded_cases, "int8"),
    "int4": partial(rounded_cases, "int4"),
    "experts8": integer_experts_cases,
    "experts": experts_cases,
    "attn_res": attn_res_cases,
    "kda": kda_cases,
    "mla": mla_cases,
    "rms_norm": rms_norm_cases,
    "activate": activate_cases,
}
PRODUCTS = ("linear", "int8", "int4", "experts8", "experts")


def torch_linear(x: Tensor, weight: Weight, out_dtype: torch.dtype | None = None) -> Tensor:
    """What a host would call. The reference copies the weight to fp32 first."""
    if not isinstance(weight, Tensor):
        return reference_linear(x, weight, out_dtype)
    return F.linear(x, weight).to(out_dtype or x.dtype)


def best_seconds(call: Callable[[], object], budget: float = 0.7) -> float:
    call()  # which may pack or quantise weights
    times: list[float] = []
    while len(times) < 2 or sum(times) < budget:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ops", nargs="*", metavar="op", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--no-torch", action="store_true", help="skip torch, which takes minutes")
    parser.add_argument("--deterministic", action="store_true", help="time that mode")
    options = parser.parse_args()
    if unknown := set(options.ops) - set(CASES):
        parser.error(f"no such op: {', '.join(sorted(unknown))}")
    torch.set_num_threads(options.threads)

    ours = load_kernels("cpu", CPU)
    if options.deterministic:
        ours = deterministic(ours)
    peer = replace(load_kernels("reference", CPU), linear=torch_linear)
    limits = Limits.measure()
    print(f"{ours.description}: {limits}\n")
    print(f"{'':36}{'ms':>10}{'GB/s':>8}{'GFLOP/s':>9}{'roofline':>10}{'torch ms':>10}{'gain':>8}")

    for op in options.ops or CASES:
        for case in CASES[op]():
            seconds = best_seconds(partial(case.run, ours))
            roofline = limits.seconds(case.bytes_moved, case.flops, bf16=op in PRODUCTS)
            row = (
                f"{op:9}{case.label:27}{seconds * 1e3:10.2f}{case.bytes_moved / seconds / 1e9:8.1f}"
                f"{case.flops / seconds / 1e9:9.0f}{roofline / seconds:10.0%}"
            )
            if not options.no_torch:
                theirs = best_seconds(partial(case.run, peer))
                row += f"{theirs * 1e3:10.2f}{theirs / seconds:7.1f}×"
            print(row, flush=True)


if __name__ == "__main__":
    main()
