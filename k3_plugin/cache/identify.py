"""Works out an engine's `Identity` from its checkpoint and dtypes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from k3_plugin.cache.keys import Identity
from k3_plugin.cache.pieces import ITEM_BYTES, Layout
from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config

INDEX_KEYS_APART = (
    "The tiered cache cannot store the index keys of {}'s own Kimi K3.1, and a restore without "
    "them would be wrong. It needs K3_PLUGIN=on."
)


def cache_config(raw: Mapping[str, Any]) -> K3Config:
    """The host's own model may serve a quantisation that ours cannot. The fingerprint covers it."""

    def unquantised(section: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: unquantised(value) if name == "text_config" and value else value
            for name, value in section.items()
            if name != "quantization_config"
        }

    config = K3Config.from_dict(unquantised(raw))
    if not 0 < len(config.kda_layers) < config.num_layers:
        raise K3Error("The tiered cache needs a model with KDA and MLA layers. Unset K3_CACHE_DIR.")
    return config


def refuse_index_keys_apart(config: K3Config, host: str) -> None:
    """For when the host's own model serves."""
    if config.mla.indexer:
        raise K3Error(INDEX_KEYS_APART.format(host))


def identify(
    checkpoint: Path,
    config: K3Config,
    cache_folder: Path,
    dtype: object,
    page_dtype: object = None,
    history_dtype: object = None,
    state_dtype: object = "float32",
    *,
    numerics: Mapping[str, Any] | None = None,
) -> Identity:
    """Each dtype is torch's or its name. Pages and history default to the activations'.

    `numerics` is `Numerics.key_facts`.
    """
    layout = Layout(
        mla_layers=config.num_mla_layers,
        row_width=config.mla.cache_width,
        page_dtype=_known(page_dtype or dtype, "MLA cache"),
        kda_layers=len(config.kda_layers),
        heads=config.kda.heads,
        head_size=config.kda.head_size,
        history_rows=config.kda.conv_taps - 1,
        history_dtype=_known(history_dtype or dtype, "convolution history"),
        state_dtype=_known(state_dtype, "KDA state"),
    )
    weights = fingerprint(checkpoint, memo_folder=cache_folder / "fingerprints")
    facts = {**_config_facts(config), **(numerics or {})}
    return Identity(weights, facts, _known(dtype, "model"), layout)


def _config_facts(config: K3Config) -> dict[str, Any]:
    """The settings that change the numbers, as part of format 1. Sizes are in the fingerprint."""
    mla, routing = config.mla, config.moe.routing if config.moe else None
    facts = {
        "eps": config.eps,
        "activation": [config.activation.gate_cap, config.activation.up_cap],
        "residual_block_size": config.residual_block_size,
        "layers": config.num_layers,
        "kda_layers": sorted(config.kda_layers),
        "decay_lower_bound": config.kda.decay_lower_bound,
        "mla": [mla.heads, mla.nope_size, mla.rope_size, mla.value_size, mla.gated],
        "latent_norm": config.moe and config.moe.latent_norm,
        "routing": routing
        and [routing.top_k, routing.scale, routing.renormalize, routing.groups, routing.top_groups],
    }
    if mla.indexer:  # absent otherwise, so that K3's keys stay as they were
        facts["indexer"] = [mla.indexer.heads, mla.indexer.head_size, mla.indexer.top_k]
    return facts


def _known(dtype: object, what: str) -> str:
    if (name := str(dtype).removeprefix("torch.")) not in ITEM_BYTES:
        raise K3Error(
            f"The tiered cache does not know a {what} in {name}, only in {', '.join(ITEM_BYTES)}. "
            "Change that dtype, or unset K3_CACHE_DIR."
        )
    return name
