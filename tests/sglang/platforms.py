from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform


class AcceleratorPlatform(CpuDeviceMixin, SRTPlatform):
    """Someone else's working device. It is enough to configure an engine, not to run one."""

    _enum = PlatformEnum.OOT
    device_name = device_type = "accelerator"

    def get_device(self, device_id=None):
        return self.device_type

    def get_default_attention_backend(self):
        return "torch_native"

    def support_mamba_cache_extra_buffer(self):
        return True
