from collections.abc import Callable

import torch
from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from k3_plugin.hosts.reach import inherits


@inherits("_enum")
class K3CpuPlatform(CpuDeviceMixin, SRTPlatform):
    """Runs on the CPU in plain torch. SGLang's own CPU platform needs `sgl_kernel`."""

    _enum = PlatformEnum.OOT

    def get_device(self, device_id: int | None = None) -> str:
        return "cpu"

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_compile_backend(self, mode: str | None = None) -> str:
        """Turns Inductor off, as compiling SGLang's helpers would stall the first requests."""
        return "eager"

    def get_torch_profiler_activity_str(self) -> str:
        return "CPU"

    def get_torch_profiler_activity(self) -> torch.profiler.ProfilerActivity:
        return torch.profiler.ProfilerActivity.CPU

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def get_speculative_cache_locs_fn(self) -> Callable[..., torch.Tensor]:
        from k3_sglang.cpu.speculation import draft_slots

        return draft_slots
