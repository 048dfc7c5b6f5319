"""Every kernel compiles for each GPU, with the arguments that K3 gives it, and fits."""

import json
import os
import re
import subprocess
import sys
from collections import Counter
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
    "_rank_keys",
}

# The degree of tensor parallelism changes the tiles on sm_90 only. fp32 is tried where shared
# memory is scarcest. The other combinations take minutes, and are asked for.
EVERY_RUN = [
    *((target, "bf16", 8) for target in TARGETS),
    ("sm_90", "bf16", 1),
    ("gfx942", "fp32", 8),
]
ON_REQUEST = pytest.mark.skipif(
    os.environ.get("K3_TEST_ALL_TARGETS") != "1", reason="set K3_TEST_ALL_TARGETS=1"
)
BUILDS = [
    pytest.param(
        target, dtype, ranks, marks=() if (target, dtype, ranks) in EVERY_RUN else ON_REQUEST
    )
    for target in TARGETS
    for dtype, ranks in [("bf16", 8), ("bf16", 1), ("fp32", 8)]
]


def launched_kernels():
    """The names of all kernels that the source launches."""
    files = Path(k3_kernels.__file__).parent.glob("*/triton*.py")
    source = "\n".join(file.read_text() for file in files)
    jitted = re.findall(r"@triton\.jit[^@]*?def (\w+)", source)
    return {name for name in jitted if re.search(rf"\b{name}\[", source)}


@pytest.mark.parametrize(("target", "dtype", "ranks"), BUILDS)
def test_kernels_fit(target, dtype, ranks):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.triton_compile", target, dtype, str(ranks)],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_DISABLE_LINE_INFO": "1"},
        capture_output=True,
        text=True,
    )
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-4000:]
    kernels = [json.loads(line) for line in done.stdout.splitlines()]

    assert {kernel["kernel"] for kernel in kernels} == launched_kernels()
    builds = Counter(kernel["kernel"] for kernel in kernels if kernel["op"] in ("kda", "mla"))
    assert builds - Counter(set(builds)) == {"_project_heads": 1}, "a new batch caused a recompile"
    for kernel in kernels:
        assert kernel["shared"] <= TARGETS[target].shared_memory, kernel
        assert not kernel["tf32"], kernel
        if dtype == "bf16":
            assert kernel["spilled"] <= SPILL_BYTES, kernel
            assert kernel["tensor_cores"] == (kernel["kernel"] in ON_TENSOR_CORES), kernel
