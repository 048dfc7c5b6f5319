"""The fastest instruction set of this CPU, rebuilt and run under AddressSanitizer and UBSan."""

import os
import shutil
import subprocess
import sys

import pytest

from k3_kernels import cpu_runtime
from tests.reference_data import ROOT

pytestmark = [
    pytest.mark.cpu_kernels,
    pytest.mark.exhaustive,  # it repeats other files' tests, after a second build
    pytest.mark.skipif(
        sys.platform != "linux" or not (shutil.which("g++") and shutil.which("cmake")),
        reason="needs Linux, g++ and cmake",
    ),
]

# Every op and weight format, through each method of product, on sizes that fill no vector.
FILES = ["test_cpu_determinism.py", "test_cpu_int4.py", "test_cpu_int8.py", "test_cpu_paths.py"]
CHOSEN = (
    "(m10 and not fp32) or matches_the_reference or any_byte or row_blocks or mla_on_any"
    " or mxfp4_experts_on_any or (test_products and bf16 and False)"
    " or (test_cpu_int4 and not fp32)"
)

SCRIPT = """
import sys, pytest, torch, k3_kernels
k3_kernels.__path__ = [sys.argv[1], *k3_kernels.__path__]
print("pytest returned", int(pytest.main(sys.argv[2:])), flush=True)

# A row too many, which shows that the library in use is the one that checks.
from k3_kernels.cpu_runtime import launch
x = torch.ones(2, 64)
launch("rms_norm", torch.empty(1, 64), x, x[0], 1e-5)
"""


def call(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def test_no_stray_access_and_no_undefined_behaviour(tmp_path):
    isa = cpu_runtime.supported_isas()[0]
    options = ["-DCMAKE_CXX_COMPILER=g++", "-DK3_SANITIZE=ON", f"-DK3_INSTRUCTION_SETS={isa}"]
    call("cmake", "-S", ROOT / "kernels" / "csrc", "-B", tmp_path, *options)
    call("cmake", "--build", tmp_path)

    runtimes = [call("g++", f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")]
    environment = {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
        "K3_CPU_ISA": isa,
        "OMP_WAIT_POLICY": "passive",
    }
    files = [ROOT / "tests" / "kernels" / name for name in FILES]
    selection = ["-qs", "-p", "no:cacheprovider", "-k", f"{isa} and ({CHOSEN})"]
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path, *files, *selection],
        capture_output=True,
        text=True,
        env=os.environ | environment,
    )
    assert "pytest returned 0" in done.stdout, done.stdout + done.stderr
    assert "heap-buffer-overflow" in done.stderr
    assert f"k3::{isa}::rms_norm" in done.stderr
