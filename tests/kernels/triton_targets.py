"""The GPUs that the kernels are compiled for."""

from typing import NamedTuple


class Target(NamedTuple):
    backend: str
    arch: int | str
    warp_size: int
    processors: int
    shared_memory: int  # bytes that one program may use
    tensor_memory: int = 0  # columns that one program may use


TARGETS = {
    "sm_80": Target("cuda", 80, 32, 108, 163 * 1024),  # A100
    "sm_89": Target("cuda", 89, 32, 128, 99 * 1024),  # RTX 4090
    "sm_90": Target("cuda", 90, 32, 132, 227 * 1024),  # H100
    "sm_100": Target("cuda", 100, 32, 148, 227 * 1024, 512),  # B200
    "sm_103": Target("cuda", 103, 32, 148, 227 * 1024, 512),  # B300
    "sm_120": Target("cuda", 120, 32, 170, 99 * 1024),  # RTX 5090
    "gfx942": Target("hip", "gfx942", 64, 304, 64 * 1024),  # MI300X
    "gfx950": Target("hip", "gfx950", 64, 256, 160 * 1024),  # MI355X
}
