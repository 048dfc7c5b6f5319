"""Compiles the kernels for a GPU that is not there, and prints what each needs as JSON lines.

    python -m tests.kernels.triton_compile TARGET bf16|fp32 RANKS [OP ...] [--sizes-only]

The real wrappers run on meta tensors at K3's shapes, under a driver that names the target and
launches nothing. So Triton sees the arguments, specialisations and options of a real run. The
interpreter must be off, which is why this is a process of its own.
"""

import argparse
import json
import re
import subprocess
import tempfile
from dataclasses import replace
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

# A meta tensor would stop at an op's fake implementation, so the launches stay plain functions.
with mock.patch("k3_kernels.library.library_op", return_value=lambda launch: launch):
    from benchmarks.gpu.workloads import EPS, SITU, Shapes, Workloads
    from k3_kernels.activation.triton import activate
    from k3_kernels.attn_res.triton import Stream
    from k3_kernels.experts.triton import run_experts
    from k3_kernels.indexer.attend import attend_selected
    from k3_kernels.indexer.triton import select
    from k3_kernels.kda.triton import kda
    from k3_kernels.linear.triton import linear
    from k3_kernels.mla.triton import mla
    from k3_kernels.norm.triton import rms_norm
    from k3_kernels.routing import Routing
    from k3_kernels.routing.triton import route
from benchmarks.packed import FORMATS
from k3_kernels.mla.fp8 import FP8
from k3_kernels.triton_runtime import current_gpu
from tests.kernels.triton_targets import TARGETS

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


def run_attn_res(make, ranks):
    for tokens in (1, 8192):
        step = make.attn_res(tokens)
        stream = Stream(*step)
        for site in range(len(step.sites.appends)):
            stream.mix(site, step.running_sum if site else None)


# Batches that differ in all that could cause a recompile. AMD's compiler also specialises on
# whether a tensor passes 2 GiB, so each batch's cache stays below that.
BATCHES = [[1, 1, 4094], [1] * 16 + [33] * 17, [1]]


def run_kda(make, ranks, state_dtype=torch.float32):
    for new in BATCHES:
        step = make.kda(new, past=64, ranks=ranks)
        step = step._replace(cache=replace(step.cache, state=step.cache.state.to(state_dtype)))
        slots = step.cache.slots
        # With snapshots at TP=8 and without at TP=1, so that both forms are compiled.
        cache = replace(step.cache, snapshot_after=slots, snapshot_slots=slots, tentative=slots)
        kda(*step._replace(cache=cache if ranks > 1 else step.cache))


def run_mla(make, ranks, page_dtype=None):
    for new in BATCHES:
        # SGLang's page size at TP=8, and one like vLLM's at TP=1.
        step = make.mla(new, past=8192, page_size=1 if ranks > 1 else 5760, ranks=ranks)
        mla(*step._replace(cache=replace(step.cache, pages=step.cache.pages.to(page_dtype))))


def run_indexer(make, ranks, page_dtype=None):
    for new in BATCHES:
        step = make.mla(new, past=8192, page_size=1 if ranks > 1 else 5760, ranks=ranks)
        tokens, width = len(step.query), step.latent.shape[1] + 128
        pages = make.activations(*step.cache.pages.shape[:2], width).to(page_dtype)
        cache = replace(step.cache, pages=pages)
        query, rows = make.activations(tokens, 32, 128), make.activations(tokens, width)
        picked = select(query, make.activations(tokens, 32), rows, cache, step.sequences, 2048)
        attend_selected(mla, step.query, step.kv_b, step.gate, cache.pages[..., :-128], picked)


def run_smaller_caches(make, ranks):
    """Compiles for a bf16 state, and for each kind of fp8 page that the GPU may meet."""
    run_kda(make, ranks, torch.bfloat16)
    for dtype in FP8 if current_gpu().is_amd else FP8[:1]:
        run_mla(make, ranks, dtype)
        run_indexer(make, ranks, dtype)


def run_moe(make, ranks):
    shapes = make.shapes
    route(make.parameters(16, shapes.experts), make.parameters(shapes.experts), Routing(16))
    for tokens in (16, 8192):
        run_experts(*make.experts(tokens, make.packed_experts(ranks)))


def run_dense_moe(make, ranks):
    route(make.parameters(16, 256), make.parameters(256), Routing(8, groups=8, top_groups=4))
    for tokens in (16, 8192):
        run_experts(*make.experts(tokens, make.packed_experts(dense=True)))


def run_formats(make, ranks):
    """Compiles each decoder into both products, for a decode and for a prefill."""
    for name in ("mxfp4", "nvfp4", "int4", "int4-128-zeros", "int4-reordered"):
        for tokens in (16, 8192):
            run_packed_linear(make, ranks, name, tokens)
            run_experts(*make.experts(tokens, make.packed_experts(ranks, format=FORMATS[name])))


def run_packed_linear(make, ranks, name="int4", tokens=16):
    linear(make.activations(tokens, 7168), make.packed_weight(FORMATS[name], 6144 // ranks, 7168))


def run_rows(make, ranks):
    for width in (512, 1536, 3584):
        rms_norm(make.activations(16, width), make.parameters(width), EPS)
    activate(*make.activations(16, 2 * 6144 // ranks).chunk(2, dim=1), SITU)


OPS = {
    "attn_res": run_attn_res,
    "kda": run_kda,
    "mla": run_mla,
    "indexer": run_indexer,
    "moe": run_moe,
    "dense_moe": run_dense_moe,
    "packed_linear": run_packed_linear,
    "rows": run_rows,
}
# The others are compiled only where they are named.
EVERY_OP = OPS | {"smaller_caches": run_smaller_caches, "formats": run_formats}


def absent_driver(target):
    properties = {"multiprocessor_count": target.processors, "max_shared_mem": target.shared_memory}
    return SimpleNamespace(
        get_current_target=lambda: GPUTarget(target.backend, target.arch, target.warp_size),
        get_current_device=lambda: target,  # Triton keeps what it compiled by device
        get_current_stream=lambda device: 0,
        utils=SimpleNamespace(get_device_properties=lambda device: properties),
    )


def compile_launches(target, run):
    """Every distinct kernel that `run` would launch."""
    kernels, real_run = {}, triton.JITFunction.run

    def compile_only(self, *, grid, warmup, **arguments):
        assert max(grid[1:], default=0) < 2**16, "CUDA limits a grid's later axes"
        kernel = real_run(self, grid=grid, warmup=True, **arguments)
        kernels[kernel.hash] = kernel

    triton.runtime.driver.set_active(absent_driver(target))
    with mock.patch.object(triton.JITFunction, "run", compile_only):
        run()
    return list(kernels.values())


def stop_at_sizes():
    """Ends each compile once shared and tensor memory are laid out: before LLVM's work."""

    def cut(backend=None, stages=None, *_):
        if stages is None:
            return "sizes only", "sizes only"  # for the key of Triton's cache
        names = list(stages)
        for name in names[names.index("llir") + 1 :]:
            stages[name] = lambda code, metadata: (metadata.setdefault("name", ""), b"")[1]
        return None

    triton.knobs.runtime.add_stages_inspection_hook = cut
    triton._C.libtriton.llvm.optimize_module = lambda *args, **kwargs: None


def registers_and_spills(kernel):
    """Registers and bytes of stack, for each thread. No kernel has a stack unless it spills."""
    if "amdgcn" in kernel.asm:
        report = kernel.asm["amdgcn"]
        patterns = r"\.vgpr_count: +(\d+)", r"\.private_segment_fixed_size: +(\d+)"
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(kernel.asm["cubin"])
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
            report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        patterns = r"REG:(\d+)", r"STACK:(\d+)"
    return [int(re.search(pattern, report)[1]) for pattern in patterns]


def measure(kernel, sizes_only):
    sizes = {
        "kernel": kernel.src.name,
        "warps": kernel.metadata.num_warps,
        "shared": kernel.metadata.shared,
        "tensor_memory": getattr(kernel.metadata, "tmem_size", 0) or 0,
    }
    if sizes_only:
        return sizes
    registers, spilled = registers_and_spills(kernel)
    code = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return sizes | {
        "registers": registers,
        "spilled": spilled,
        "tf32": bool(re.search(r"mma\S*tf32|mfma\S*xf32", code)),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma|v_mfma", code)),
    }


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("dtype", choices=DTYPES)
    parser.add_argument("ranks", help="tensor-parallel sizes, with commas between them")
    parser.add_argument("ops", nargs="*", default=list(OPS))
    parser.add_argument("--sizes-only", action="store_true")
    options = parser.parse_args()
    if options.sizes_only:
        stop_at_sizes()
    make = Workloads(Shapes(), torch.device("meta"), DTYPES[options.dtype])
    for ranks, op in product(map(int, options.ranks.split(",")), options.ops):
        for kernel in compile_launches(TARGETS[options.target], partial(EVERY_OP[op], make, ranks)):
            facts = {"op": op, "ranks": ranks, **measure(kernel, options.sizes_only)}
            print(json.dumps(facts), flush=True)


if __name__ == "__main__":
    main()
