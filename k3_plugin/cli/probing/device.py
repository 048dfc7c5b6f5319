"""Describes the device that a host would use on this machine."""

import platform

import torch

from k3_plugin.system.machine import available_bytes


def default_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU"


def rank_memory(device: torch.device, ranks: int = 1) -> int:
    """Returns the bytes that one rank can use: a whole GPU, or its share of the free RAM."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return available_bytes() // ranks
