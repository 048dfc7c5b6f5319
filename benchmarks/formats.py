"""Times the CPU's experts in each packed format, in bytes a second beside MXFP4's.

    python -m benchmarks.formats [--tokens 1] [--rounds 15]

The formats take turns, so that a noisy neighbour slows them all alike. Each has more experts than
a CPU's caches hold.
"""

import argparse
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import Tensor

from benchmarks.packed import FORMATS, random_matrix
from k3_kernels.activation import Activation
from k3_kernels.experts import Expert
from k3_kernels.formats import Format
from k3_kernels.kernel_set import KernelSet, load_kernels

CPU = torch.device("cpu")
# An expert's width and inner size, and how many a token chooses.
MODELS = {"Kimi K3": (3584, 3072, 16), "Kimi Linear": (2304, 1024, 8)}
_UNCACHED_BYTES = 2**28


def prepare(
    kernels: KernelSet, format: Format, sizes: tuple[int, int, int], tokens: int
) -> Callable[[], float]:
    """Returns a function that runs every expert once, and gives the bytes a second."""
    width, inner, top_k = sizes
    first = [random_matrix(format, *shape) for shape in [(inner, width)] * 2 + [(width, inner)]]
    size = sum(part.nbytes for matrix in first for part in matrix.tensors())
    count = -(-_UNCACHED_BYTES // (size * top_k)) * top_k
    experts = [Expert(*(matrix.map(Tensor.clone) for matrix in first)) for _ in range(count)]
    packed = kernels.pack_experts(experts, CPU)
    x, weights = torch.randn(tokens, width).bfloat16(), torch.full((tokens, top_k), 1 / top_k)
    steps = [ids.expand(tokens, -1) for ids in torch.arange(count).int().split(top_k)]

    def run() -> float:
        start = time.perf_counter()
        for ids in steps:
            kernels.run_experts(x, packed, ids, weights, Activation())
        return count * size / (time.perf_counter() - start)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tokens", type=int, default=1, help="for each expert")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    kernels = load_kernels("cpu", CPU)
    print(kernels.description)
    for model, sizes in MODELS.items():
        runs = {format: prepare(kernels, format, sizes, args.tokens) for format in FORMATS.values()}
        rounds = [[run() for run in runs.values()] for _ in range(args.rounds)]
        for index, format in enumerate(runs):
            speed = median(speeds[index] for speeds in rounds)
            share = median(speeds[index] / speeds[0] for speeds in rounds)
            print(f"{model:12} {format!s:52} {speed / 1e9:5.1f} GB/s {share:5.0%} of MXFP4")


if __name__ == "__main__":
    main()
