"""Times a call on the GPU. A rehearsal reads the CPU's clock instead, which says nothing."""

import time
from collections.abc import Callable

import torch
import triton


def gpu_seconds(run: Callable[[], object], in_graph: bool, milliseconds: int) -> float:
    """Returns the median time of calls that fill `milliseconds`. The cache is flushed for each."""
    if triton.knobs.runtime.interpret:
        return wall_seconds(run, repeats=1)
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    options = {"warmup": milliseconds // 8, "rep": milliseconds, "return_mode": "median"}
    return triton.testing.do_bench(run, **options) / 1e3


def wall_seconds(run: Callable[[], object], repeats: int) -> float:
    """Returns the median time of a call that itself waits for the GPU."""
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return sorted(times)[repeats // 2]
