"""Describes the GPU and the software, for the report's first line."""

import os
import platform
import subprocess
from typing import Any

from benchmarks.gpu import ROOT
from benchmarks.gpu.report import ReportError

_BYTES_PER_WORKER = 8 * 2**30
_MOST_WORKERS = 16


def examine_machine(tiny: bool) -> dict[str, Any]:
    import torch

    from k3_kernels.kernel_set import KernelsUnavailableError
    from k3_kernels.triton_runtime import current_gpu, describe

    if tiny:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    elif not torch.cuda.is_available() or os.environ.get("TRITON_INTERPRET") == "1":
        raise ReportError("This needs a GPU, and TRITON_INTERPRET unset. --tiny needs neither.")
    try:
        description = describe(torch.device("cpu" if tiny else "cuda"))
    except KernelsUnavailableError as error:
        raise ReportError(str(error)) from None
    # Most of the time goes into compiling, on the CPU, so several processes share the GPU.
    room = 1 if tiny else torch.cuda.mem_get_info()[0] // _BYTES_PER_WORKER
    return {
        "gpu": description,
        "architecture": current_gpu().architecture,
        "versions": f"torch {torch.__version__}, Python {platform.python_version()}, {_commit()}",
        "workers": max(min(len(os.sched_getaffinity(0)), room, _MOST_WORKERS), 1),
    }


def _commit() -> str:
    try:
        command = ["git", "describe", "--always", "--dirty"]
        return subprocess.check_output(
            command, cwd=ROOT, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "not a git checkout"
