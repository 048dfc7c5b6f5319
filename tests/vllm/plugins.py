"""Other vLLM plugins, which tests install beside ours."""

from tests.reference_data import ROOT


def install(folder, name, version="0", entry_points=""):
    """Make a distribution visible from `folder`. Returns the variables for a child to see it."""
    metadata = folder / f"{name}-{version}.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    (metadata / "entry_points.txt").write_text(entry_points)
    return {"PYTHONPATH": f"{folder}:{ROOT}"}


def install_platform(folder, function):
    return install(
        folder, "other", entry_points=f"[vllm.platform_plugins]\nother = {__name__}:{function}"
    )


def accelerator():
    return "tests.vllm.platforms.AcceleratorPlatform"


def interpreted_gpu():
    return "tests.vllm.platforms.InterpretedGpuPlatform"
