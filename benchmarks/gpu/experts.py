"""Times one layer's packed experts, sorting included. Only the chosen experts' bytes count."""

from dataclasses import replace
from functools import partial

from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import Workloads
from benchmarks.packed import FORMATS
from k3_kernels.experts.triton import run_experts


def layer(
    make: Workloads, name: str, tokens: int, ranks: int, whole: bool = False, swept: str = ""
) -> Case:
    """A rank holds a part of every expert, or under expert parallelism some `whole` ones."""
    shapes = make.shapes
    if whole:
        held = replace(make, shapes=replace(shapes, experts=shapes.experts // ranks))
        packed = held.packed_experts(format=FORMATS[name])._replace(total=shapes.experts)
    else:
        packed = make.packed_experts(ranks, format=FORMATS[name])
    step, count = make.experts(tokens, packed), len(packed.down.values)
    chosen = step.ids[step.ids < count]
    layer_bytes = sum(part.nbytes for matrix in packed[:2] for part in matrix.tensors())
    inner = shapes.expert_inner // (1 if whole else ranks)
    return Case(
        f"Experts in {name}, {tokens} tokens, {'EP' if whole else 'TP'}={ranks}",
        lambda: Trial(partial(run_experts, *step)),
        bytes_moved=len(chosen.unique()) * layer_bytes // count,
        flops=6 * len(chosen) * shapes.expert_width * inner,
        in_graph=tokens <= 64,
        swept=(swept,) if swept else (),
    )
