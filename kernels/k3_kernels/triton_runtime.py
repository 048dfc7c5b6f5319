"""Checks that the Triton kernels can run, and finds the GPU's features and its tile sizes."""

import logging
from dataclasses import dataclass
from functools import cache

import numpy
import torch
from packaging.version import Version

from k3_kernels.kernel_set import KernelsUnavailableError
from k3_kernels.triton_tiles import FP32_CHANGES, Row, Tiles, tiles_for

_OLDEST_TRITON = (3, 6)
_OLDEST_CAPABILITY = (8, 0)  # the first with bf16 tensor cores


@dataclass(frozen=True, slots=True)
class Gpu:
    architecture: str  # names its row in the table of tiles
    row: Row
    processors: int
    warp_size: int = 32
    is_amd: bool = False
    overlaps_launches: bool = False  # has programmatic dependent launch
    converts_fp8: bool = False

    def tiles(self, launch: str, dtype: torch.dtype) -> Tiles:
        """Returns a launch's tile sizes, for activations of `dtype`."""
        if dtype == torch.float32:
            return {**self.row[launch], **FP32_CHANGES.get(launch, {})}
        return self.row[launch]

    @property
    def all_registers(self) -> dict[str, int]:
        """Launch options that stop ptxas from spilling to fit a second program on a processor."""
        return {} if self.is_amd else {"maxnreg": 255}

    def warps(self, elements: int, per_thread: int) -> int:
        """Returns how many warps give each thread about `per_thread` of 2**n `elements`."""
        return min(max(elements // (per_thread * self.warp_size), 1), 512 // self.warp_size)


# The interpreter runs an H100's tiles, but one program at a time: more splits would gain nothing.
INTERPRETER = Gpu("sm_90", tiles_for("sm_90"), processors=8)


def current_gpu() -> Gpu:
    import triton

    if triton.knobs.runtime.interpret:
        return INTERPRETER
    return _query(triton.runtime.driver.active.get_current_device())


@cache
def _query(index: int) -> Gpu:
    import triton

    driver = triton.runtime.driver.active
    target, properties = driver.get_current_target(), driver.utils.get_device_properties(index)
    architecture = target.arch if target.backend == "hip" else f"sm_{target.arch}"
    return Gpu(
        architecture=architecture,
        row=tiles_for(architecture),
        processors=properties["multiprocessor_count"],
        warp_size=target.warp_size,
        is_amd=target.backend == "hip",
        overlaps_launches=target.backend == "cuda" and target.arch >= 90,
        converts_fp8=target.backend == "hip" or target.arch >= 89,
    )


@cache
def report_fallback(message: str) -> None:
    """Logs each message once."""
    logging.getLogger("k3_kernels").warning(message)


def _release(version: str) -> tuple[int, ...]:
    return Version(version).release[:2]


def describe(device: torch.device) -> str:
    try:
        import triton
    except ImportError as error:
        raise KernelsUnavailableError(
            f"Triton cannot be imported ({error}). Install a GPU build of torch, which brings it."
        ) from error

    version = f"Triton {triton.__version__}"
    if _release(triton.__version__) < _OLDEST_TRITON:
        raise KernelsUnavailableError(
            f"{version} is too old for these kernels. Install torch 2.11 or later, with its Triton."
        )
    if triton.knobs.runtime.interpret:
        if _release(triton.__version__) == (3, 6) and _release(numpy.__version__) >= (2, 4):
            raise KernelsUnavailableError(
                f"The interpreter of {version} cannot run a loop under NumPy {numpy.__version__}. "
                "Install 'numpy<2.4', or a later Triton."
            )
        return f"{version}, interpreted: slow, for checks only"
    if device.type != "cuda":
        raise KernelsUnavailableError(
            f"The Triton kernels need an NVIDIA or AMD GPU, and the device is {device}. Choose the "
            "cpu kernels, or set TRITON_INTERPRET=1 to check these slowly without a GPU."
        )

    if device.index is not None and device.index != torch.cuda.current_device():
        raise KernelsUnavailableError(
            f"Triton launches on the current GPU, and that is not {device}. "
            f"Call torch.cuda.set_device({device.index}) first."
        )

    name, capability = torch.cuda.get_device_name(device), torch.cuda.get_device_capability(device)
    if torch.version.hip is None and capability < _OLDEST_CAPABILITY:
        raise KernelsUnavailableError(
            f"{name} (compute capability {capability[0]}.{capability[1]}) has no bf16 tensor "
            "cores. Use an Ampere or later GPU, or choose the reference kernels."
        )
    return f"{version} on {name}"
