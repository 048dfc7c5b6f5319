"""The architectures that our model serves, and the errors for what it does not support."""

from k3_plugin.errors import K3Error
from k3_plugin.model.indexer_config import ARCHITECTURE as K31

# These use K3's chat format and take images. Kimi Linear does neither.
K3_ARCHITECTURES = ("KimiK3ForConditionalGeneration", K31)
ARCHITECTURES = (*K3_ARCHITECTURES, "KimiLinearForCausalLM")


def gpu_needed(host: str, architecture: str) -> K3Error:
    return K3Error(
        f"{host} found no GPU, and k3-plugin's CPU platform serves only "
        f"{', '.join(ARCHITECTURES)}. For {architecture}, use a GPU or {host}'s CPU build."
    )


def refuse_for_our_model(flags: list[str], host: str) -> None:
    if flags:
        raise K3Error(
            f"k3-plugin's model does not support {', '.join(flags)}. Drop that, or on a GPU set "
            f"K3_PLUGIN=off to use {host}'s own model."
        )
