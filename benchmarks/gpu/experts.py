"""Times one layer's packed experts, sorting included. Only the chosen experts' bytes count."""

from functools import partial

import torch

from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import Workloads
from benchmarks.packed import FORMATS
from k3_kernels.experts import Expert, reference
from k3_kernels.experts.triton import PackedExperts, pack_experts, run_experts

# The experts repeat after this many, which saves drawing gigabytes. No tile size is a multiple.
_DISTINCT = 7


def layer(
    make: Workloads, name: str, tokens: int, ranks: int, whole: bool = False, swept: str = ""
) -> Case:
    """A rank holds a part of every expert, or under expert parallelism some `whole` ones."""
    shapes, width = make.shapes, make.shapes.expert_width
    count = shapes.experts // (ranks if whole else 1)
    inner = shapes.expert_inner // (1 if whole else ranks)
    sizes = (inner, width), (inner, width), (width, inner)
    distinct = [
        Expert(*(make.packed_weight(FORMATS[name], *size) for size in sizes))
        for _ in range(_DISTINCT)
    ]
    kinds = torch.arange(count, device=make.device) % _DISTINCT
    gate_up, down, _ = pack_experts(distinct, make.device)
    packed = PackedExperts(
        gate_up.map(lambda part: part[kinds]), down.map(lambda part: part[kinds]), shapes.experts
    )
    step = make.experts(tokens, packed)
    unpacked = [distinct[index % _DISTINCT] for index in range(count)]
    chosen = step.ids[step.ids < count]
    layer_bytes = sum(part.nbytes for matrix in packed[:2] for part in matrix.tensors())
    return Case(
        f"Experts in {name}, {tokens} tokens, {'EP' if whole else 'TP'}={ranks}",
        lambda: Trial(partial(run_experts, *step)),
        reference=partial(reference.run_experts, step.x, unpacked, *step[2:]),
        bytes_moved=len(chosen.unique()) * layer_bytes // count,
        flops=6 * len(chosen) * width * inner,
        in_graph=tokens <= 64,
        swept=(swept,) if swept else (),
    )
