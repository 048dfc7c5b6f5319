"""The device, and the kernels that the plugin's model would run on it."""

from pathlib import Path

import torch

from k3_plugin.cli.probing.device import device_name, rank_memory
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.reporting.text import readable_size
from k3_plugin.errors import K3Error
from k3_plugin.serving.choices import Choices
from k3_plugin.system.machine import thread_count

_GPU_DRIVERS = (Path("/dev/nvidiactl"), Path("/dev/kfd"))


def check_device(device: torch.device) -> Check:
    name, memory = device_name(device), readable_size(rank_memory(device))
    torch_version = f"torch {torch.__version__}"
    if device.type == "cuda":
        count = torch.cuda.device_count()
        return Check("device", "ok", f"{count} × {name} of {memory}, {torch_version}")
    detail = f"{name}, {memory} free, {thread_count()} of its cores in use, {torch_version}"
    if any(driver.exists() for driver in _GPU_DRIVERS):
        detail += "; a GPU driver is loaded, but torch sees no GPU"
        remedy = "Check CUDA_VISIBLE_DEVICES, and that torch was built for this driver."
        return Check("device", "warning", detail, remedy)
    return Check("device", "ok", detail)


def check_kernels(choices: Choices) -> Check:
    choice = choices.settings.kernels
    try:
        kernels, fallback = choices.describe_kernels(), choices.selection.fallback_reason
    except K3Error as error:
        return Check("kernels", "failed", str(error), "Mend that, or unset the variable.")
    if fallback:
        detail = f"{kernels}, which are slow, as the fast ones cannot run"
        return Check("kernels", "warning", detail, fallback)
    if choice == "auto":
        return Check("kernels", "ok", f"{kernels}: the fastest for this device")
    detail = f"{kernels}: K3_KERNELS={choice}"
    if choice == "reference":
        return Check("kernels", "warning", detail, "These are slow. Unset K3_KERNELS to serve.")
    return Check("kernels", "ok", detail)
