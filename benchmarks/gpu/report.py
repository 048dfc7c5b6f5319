"""Runs our kernel and its peers on a case, and prints a line for each."""

from collections.abc import Callable

import torch
import triton

from benchmarks.gpu.case import Case, difference
from benchmarks.gpu.peers import MissingPeerError

# A few roundings to bf16 stay well below this. A peer called wrongly does not.
_AGREEMENT = 0.03

Timer = Callable[[Callable[[], object], bool], float]


def gpu_seconds(run: Callable[[], object], in_graph: bool) -> float:
    """Returns the median time on the GPU, whose cache is flushed before each run."""
    if in_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    return triton.testing.do_bench(run, warmup=50, rep=400, return_mode="median") / 1e3


def copy_bandwidth(device: torch.device) -> float:
    """Measures how many bytes a copy reads and writes in a second."""
    source = torch.randn(2**28, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / gpu_seconds(lambda: target.copy_(source), in_graph=False)


def report(case: Case, timer: Timer | None, bandwidth: float) -> bool:
    """Prints a case's results, and returns whether every peer that ran agrees with ours."""
    print(f"\n{case.name}{', in a graph' if case.in_graph and timer else ''}")
    ours = case.ours()
    expected = ours.run()
    agreed = bool(expected.isfinite().all())
    our_seconds = timer(ours.run, case.in_graph) if timer else 0.0
    figures = _figures(case, our_seconds, bandwidth) if timer else "ran"
    print(f"  {'ours':<11}{figures}{'' if agreed else '  NOT FINITE'}", flush=True)

    for name, build in case.peers.items():
        try:
            peer = build()
            error = difference(peer.finish(peer.run()), expected)
            seconds = timer(peer.run, case.in_graph) if timer else 0.0
        except MissingPeerError as reason:
            line = f"missing: {reason}"
        except Exception as reason:  # one peer's failure must not cost the other figures
            line = f"failed: {type(reason).__name__}: {str(reason)[:200]}"
        else:
            agreed &= error <= _AGREEMENT
            line = f"differs by {error:.0e}{'' if error <= _AGREEMENT else '  DISAGREES'}"
            if timer:
                ratio = f"ours is {seconds / our_seconds:.2f}x as fast"
                line = f"{_figures(case, seconds, bandwidth)}  {ratio}, {line}"
        print(f"  {name:<11}{line}", flush=True)
    return agreed


def _figures(case: Case, seconds: float, bandwidth: float) -> str:
    text = f"{seconds * 1e3:9.3f} ms"
    if case.bytes_moved:
        rate = case.bytes_moved / seconds
        text += f"{rate / 1e9:7.0f} GB/s ({rate / bandwidth:4.0%} of a copy)"
    if case.flops:
        text += f"{case.flops / seconds / 1e12:7.1f} TFLOP/s"
    return text
