"""Times one layer's MXFP4 experts, sorting included. Only the chosen experts' bytes count."""

from functools import partial

from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import Workloads
from k3_kernels.experts.triton import run_experts


def mxfp4(make: Workloads, tokens: int, in_graph: bool) -> Case:
    shapes, step = make.shapes, make.experts(tokens, make.packed_experts())
    layer_bytes = sum(part.nbytes for matrix in step.experts[:2] for part in matrix.tensors())
    return Case(
        f"MXFP4 experts, {tokens} tokens",
        lambda: Trial(partial(run_experts, *step)),
        bytes_moved=len(step.ids.unique()) * layer_bytes // shapes.experts,
        flops=6 * step.ids.numel() * shapes.expert_width * shapes.expert_inner,
        in_graph=in_graph,
    )
