"""Another platform plugin, which tests install beside ours."""

from tests.vllm.plugins import install


def install_accelerator(folder):
    entry_points = f"[sglang.srt.platforms]\nother = {__name__}:offer"
    return install(folder, "other", entry_points=entry_points)


def offer():
    return "tests.sglang.platforms.AcceleratorPlatform"
