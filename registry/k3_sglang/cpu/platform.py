from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from k3_plugin.hosts.reach import inherits


@inherits("_enum")
class K3CpuPlatform(CpuDeviceMixin, SRTPlatform):
    """Its device is the CPU, but it is not SGLang's CPU platform, which needs `sgl_kernel`."""

    _enum = PlatformEnum.OOT

    def get_device(self, device_id: int | None = None) -> str:
        return "cpu"

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def get_compile_backend(self, mode: str | None = None) -> str:
        """Inductor would stall the first requests to compile the scheduler's small helpers."""
        return "eager"

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True
