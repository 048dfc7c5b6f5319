"""Every kernel compiles for each GPU, with the arguments that K3 gives it, and fits."""

import ast
import json
import os
import subprocess
import sys
from collections import Counter
from itertools import product
from pathlib import Path

import pytest

import k3_kernels
from tests.kernels.triton_targets import TARGETS

pytestmark = pytest.mark.triton

# ptxas may park a few values to round down a kernel's registers. A tile that does not fit costs
# hundreds of bytes.
SPILL_BYTES = 128
ON_TENSOR_CORES = {
    "_score_entries",
    "prepare_chunks",
    "scan_chunks",
    "_project_heads",
    "_attend_split",
    "_expand_window",
    "attend_window",
    "multiply_tiles",
    "multiply_packed",
    "_rank_keys",
}

# The hosts' recipes run these GPUs on up to 32 ranks.
IN_RECIPES = ["sm_90", "sm_100", "sm_103", "gfx950"]
# These have the tiles of sm_100 and gfx942, and no less memory, so they get fewer builds.
SUCCESSORS = ["sm_103", "gfx950"]
FOREBEARS = [target for target in TARGETS if target not in SUCCESSORS]

# Each takes about a minute, so `make test` builds every op for the B200 only.
BUILDS = [
    pytest.param(*build, marks=() if build == ("sm_100", "bf16", 8) else pytest.mark.exhaustive)
    for target in TARGETS
    for build in [(target, "bf16", 8), (target, "bf16", 1), (target, "fp32", 8)]
    if target in FOREBEARS or build[1:] == ("bf16", 8)
]


def find_launches():
    """Every `kernel[grid](...)` in the source, with the kernel's name."""
    files = Path(k3_kernels.__file__).parent.rglob("*.py")
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    jitted = {
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(line).startswith("triton.jit") for line in node.decorator_list)
    }
    return [
        (name, node)
        for node in nodes
        if isinstance(node, ast.Call)
        and isinstance(node.func, ast.Subscript)
        and (name := ast.unparse(node.func.value).rpartition(".")[2]) in jitted
    ]


def test_every_launch_passes_its_arguments_by_keyword():
    launches = find_launches()
    assert {name for name, _ in launches} > ON_TENSOR_CORES
    assert [name for name, call in launches if call.args] == []


@pytest.mark.parametrize(("target", "dtype", "ranks"), BUILDS)
def test_kernels_fit(target, dtype, ranks):
    kernels = compile_and_check(target, dtype, ranks)
    assert {kernel["kernel"] for kernel in kernels} == {name for name, _ in find_launches()}
    assert_no_batch_recompiles(kernels)


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", IN_RECIPES)
def test_kernels_fit_on_more_ranks(target):
    """These ops hold K3's products whose constants change with the count of ranks."""
    kernels = compile_and_check(target, "bf16", "16,32", "kda", "mla", "moe", "--sizes-only")
    for ranks in (16, 32):
        built = {kernel["kernel"] for kernel in kernels if kernel["ranks"] == ranks}
        assert built >= ON_TENSOR_CORES - {"_score_entries", "_rank_keys", "multiply_packed"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(("target", "ranks"), [*product(FOREBEARS, [1, 8]), ("gfx950", 8)])
def test_kernels_fit_with_fp8_pages_and_a_bf16_state(target, ranks):
    built = {k["kernel"] for k in compile_and_check(target, "bf16", ranks, "smaller_caches")}
    assert {"_attend_split", "_expand_window", "_rank_keys", "_decode", "scan_chunks"} <= built


@pytest.mark.exhaustive
@pytest.mark.parametrize("target", ["sm_80", "sm_90", "sm_100", "gfx942"])
def test_every_weight_format_fits(target):
    built = Counter(k["kernel"] for k in compile_and_check(target, "bf16", 8, "formats"))
    assert (built["multiply_packed"], built["multiply_tiles"]) == (10, 20)


def assert_no_batch_recompiles(kernels):
    builds = Counter(kernel["kernel"] for kernel in kernels if kernel["op"] in ("kda", "mla"))
    assert builds - Counter(set(builds)) == {"_project_heads": 1}


def compile_and_check(target, dtype, ranks, *ops):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton_compile", target, dtype, str(ranks), *ops],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    for kernel in kernels:
        assert kernel["shared"] <= TARGETS[target].shared_memory, kernel
        assert kernel["tensor_memory"] <= TARGETS[target].tensor_memory, kernel
        if "--sizes-only" in ops:
            continue
        assert not kernel["tf32"], kernel
        if dtype == "bf16":
            assert kernel["spilled"] <= SPILL_BYTES, kernel
            assert kernel["tensor_cores"] == (kernel["kernel"] in ON_TENSOR_CORES), kernel
    return kernels
