"""Compares the pager with parallel direct reads of the same experts, in turns.

    python -m benchmarks.paging.reads FOLDER

It writes 64 experts of K3's size (1.1 GB) to the folder, and removes them at the end. The pager's
time is that of whole decode steps of one layer, arithmetic included.
"""

import argparse
import mmap
import os
import time
import warnings
from pathlib import Path
from statistics import median
from tempfile import TemporaryFile

import torch

from k3_kernels.activation import Activation
from k3_kernels.experts import Expert
from k3_kernels.formats import Matrix
from k3_kernels.formats.mxfp4 import MXFP4
from k3_kernels.kernel_set import load_kernels
from k3_plugin.cli.plan.drive import PIECE_BYTES, time_direct_reads

EXPERTS, TOP_K, WIDTH, INNER = 64, 16, 3584, 3072
MATRIX_BYTES = MXFP4.nbytes(INNER, WIDTH)
EXPERT_BYTES = 3 * MATRIX_BYTES


def experts_in(stored: torch.Tensor) -> list[Expert]:
    def matrix(part: torch.Tensor, rows: int) -> Matrix:
        values, scales = part.split([INNER * WIDTH // 2, INNER * WIDTH // 32])
        return Matrix(values.view(rows, -1), scales.view(rows, -1), MXFP4)

    each = stored.view(EXPERTS, 3, MATRIX_BYTES)
    return [Expert(*map(matrix, parts, (INNER, INNER, WIDTH))) for parts in each]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    cpu = torch.device("cpu")
    kernels, x, weights = load_kernels("cpu", cpu), torch.randn(1, WIDTH), torch.ones(1, TOP_K)

    with TemporaryFile(dir=args.folder) as file:
        noise = torch.randint(119, 122, [EXPERT_BYTES], dtype=torch.uint8).numpy().tobytes()
        file.writelines([noise] * EXPERTS)
        file.flush()
        os.fsync(file.fileno())
        mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        with warnings.catch_warnings(action="ignore"):  # torch warns of any read-only buffer
            stored = experts_in(torch.frombuffer(mapping, dtype=torch.uint8))

        def pager(steps: torch.Tensor) -> float:
            packed, began = kernels.pack_experts(stored, cpu), time.perf_counter()
            for ids in steps:
                kernels.run_experts(x, packed, ids[None].int(), weights, Activation(4.0, 25.0))
            return steps.numel() * EXPERT_BYTES / (time.perf_counter() - began)

        def direct(steps: torch.Tensor) -> float:
            firsts = (steps.sort().values.flatten() * EXPERT_BYTES).tolist()
            pieces = range(0, EXPERT_BYTES - PIECE_BYTES + 1, PIECE_BYTES)
            starts = [first + start for first in firsts for start in pieces]
            return time_direct_reads(Path(f"/proc/self/fd/{file.fileno()}"), starts)

        speeds: dict[object, list[float]] = {pager: [], direct: []}
        for turn in range(args.rounds):
            steps = torch.randperm(EXPERTS).view(-1, TOP_K)
            for reader in (pager, direct) if turn % 2 else (direct, pager):
                mapping.madvise(mmap.MADV_DONTNEED)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                speeds[reader].append(reader(steps) / 1e9)

    ratios = [ours / limit for ours, limit in zip(*speeds.values(), strict=True)]
    rows = {"pager, GB/s": speeds[pager], "direct, GB/s": speeds[direct], "ratio": ratios}
    for name, values in rows.items():
        print(f"{name}: {median(values):.2f} ({min(values):.2f} to {max(values):.2f})")


if __name__ == "__main__":
    main()
