"""Opens the tiered cache for a plan, under keys that cover the weights, config and numerics."""

from collections.abc import Mapping
from logging import Logger
from pathlib import Path
from typing import Any

from k3_plugin.cache.api import PAGE_TOKENS, Array, Identity, Layout, TieredCache
from k3_plugin.cache.metrics import Export
from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.serving.plan import INDEX_KEYS_APART, Plan


def cache_config(raw: Mapping[str, Any]) -> K3Config:
    """Parse a config without its quantisation, which only the host's own model may know."""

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


def refuse_unsupported(plan: Plan, flags: Mapping[str, object]) -> None:
    """Refuse a model that the cache cannot serve, and each of `flags` that maps to a true value."""
    if cache_config(plan.model.raw_config).mla.indexer and not plan.ours:
        raise K3Error(INDEX_KEYS_APART.format(plan.host.name))
    if refused := ", ".join(flag for flag, given in flags.items() if given):
        raise K3Error(f"The tiered cache does not support {refused}. Drop that, or the cache.")


def open_cache(
    plan: Plan, page: list[Array], snapshot: list[Array], log: Logger, export: Export | None = None
) -> TieredCache:
    """Open the cache for a host that keeps these arrays for each page and each snapshot."""
    assert plan.cache, "a host loads our connector or backend only if the plan has a cache"
    config, host = cache_config(plan.model.raw_config), plan.host
    identity = _identify(plan.model.folder, config, plan.cache.folder, host.dtype, plan.key_facts)
    layout = Layout(config.num_layers, config.kda_layers, page, snapshot)
    return TieredCache.open(plan.cache, identity, layout, log, export, host.ranks_here)


def describe_checkpoint(
    checkpoint: Path, cache: Path, dtype: str, numerics: Mapping[str, Any] | None = None
) -> tuple[Identity, Layout]:
    """Return what a host would tell the cache about our model, for tools that run no host."""
    config = cache_config(read_json(checkpoint / "config.json"))
    heads, size = config.kda.heads, config.kda.head_size
    rows = Array("rows", dtype, (PAGE_TOKENS, config.mla.cache_width))
    state = Array("state", "float32", (heads, size, size), split_axis=0)
    history = Array("history", dtype, (config.kda.conv_taps - 1, 3, heads, size), split_axis=2)
    layout = Layout(config.num_layers, config.kda_layers, [rows], [state, history])
    return _identify(checkpoint, config, cache, dtype, numerics or {}), layout


def _identify(
    checkpoint: Path, config: K3Config, cache: Path, dtype: object, numerics: Mapping[str, Any]
) -> Identity:
    """Fingerprint the weights, and list the settings that change the numbers, as format 1 does."""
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
    weights = fingerprint(checkpoint, memo_folder=cache / "fingerprints")
    return Identity(weights, {**facts, **numerics}, str(dtype).removeprefix("torch."))
