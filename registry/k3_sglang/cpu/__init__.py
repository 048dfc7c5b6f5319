"""Runs SGLang on a machine with no GPU."""


def on_our_platform() -> bool:
    from sglang.srt.platforms import current_platform

    from k3_sglang.cpu.platform import K3CpuPlatform

    return isinstance(current_platform, K3CpuPlatform)
