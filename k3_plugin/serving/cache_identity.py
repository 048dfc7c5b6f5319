"""Opens the tiered cache for a plan, under keys that cover the weights, config and numerics."""

import re
from collections.abc import Mapping
from contextlib import suppress
from logging import Logger
from pathlib import Path
from typing import Any, NamedTuple

from k3_plugin.cache.api import (
    PAGE_TOKENS,
    Array,
    Draft,
    Identity,
    Layout,
    TieredCache,
    UnknownLayoutError,
)
from k3_plugin.cache.metrics import Export
from k3_plugin.checkpoint.fingerprint import fingerprint
from k3_plugin.checkpoint.folder import INDEX, read_json
from k3_plugin.checkpoint.index import open_shards, read_index
from k3_plugin.checkpoint.objects import fingerprint_objects
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.serving.plan import Plan, StoredModel

# The names under which a host's own model finds the scales of an fp8 cache.
_HOST_CACHE_SCALE = re.compile(r"\.(k|kv)_scale$|\.k_proj\.output_scale$")
# The fields of a config that call for sparse attention.
_SPARSE_FIELDS = ("dsa_config", "index_topk", "architectures", "model_type")


class DraftModel(NamedTuple):
    """A draft model that keeps a cache of its own, which is stored with the model's."""

    folder: Path
    cache: Draft
    weights_url: str | None = None  # as in `StoredModel`


def cache_config(raw: Mapping[str, Any], ours: bool = True) -> K3Config:
    """Parse a config without the parts of which the host's own model knows more than ours."""
    dropped = ("quantization_config", *(() if ours else _SPARSE_FIELDS))

    def trimmed(section: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: trimmed(value) if name == "text_config" and value else value
            for name, value in section.items()
            if name not in dropped
        }

    config = K3Config.from_dict(trimmed(raw))
    if not 0 < len(config.kda_layers) < config.num_layers:
        raise K3Error("The tiered cache needs a model with KDA and MLA layers. Unset K3_CACHE_DIR.")
    return config


def refuse_unsupported(plan: Plan, flags: Mapping[str, object]) -> None:
    """Refuse a model that the cache cannot serve, and each of `flags` that maps to a true value."""
    cache_config(plan.model.raw_config, plan.ours)
    if refused := ", ".join(flag for flag, given in flags.items() if given):
        raise K3Error(f"The tiered cache does not support {refused}. Drop that, or the cache.")


def open_cache(
    plan: Plan,
    page: list[Array],
    snapshot: list[Array],
    log: Logger,
    export: Export | None = None,
    draft: DraftModel | None = None,
) -> TieredCache:
    """Open the cache for a host that keeps these arrays for each page and each snapshot."""
    return open_described(plan, *describe_host(plan, page, snapshot, draft), log, export)


def open_described(
    plan: Plan, identity: Identity, layout: Layout, log: Logger, export: Export | None = None
) -> TieredCache:
    assert plan.cache, "a host loads our connector or backend only if the plan has a cache"
    return TieredCache.open(plan.cache, identity, layout, log, export, plan.host.ranks_here)


def describe_host(
    plan: Plan, page: list[Array], snapshot: list[Array], draft: DraftModel | None = None
) -> tuple[Identity, Layout]:
    """Return what the keys cover, for a host that keeps these arrays.

    An array's name, dtype and shape are part of the keys. So an array in a host's own packing, such
    as index keys, must be named after that host and packing.
    """
    assert plan.cache, "a host loads our connector or backend only if the plan has a cache"
    raw, host = plan.model.raw_config, plan.host
    config, facts = cache_config(raw, plan.ours), dict(plan.key_facts)
    if plan.ours:
        facts |= _activation_facts(raw)
    if not plan.ours and (sparse := (raw.get("text_config") or raw).get("dsa_config")):
        if len(page) == 1:
            raise UnknownLayoutError("its pages lack the index keys of Kimi K3.1")
        facts["dsa_config"] = sparse
    if page[0].dtype.startswith("float8") and _has_cache_scales(plan.model):
        facts["cache_scales"] = [host.name, plan.ours]  # each model class reads them in its own way
    if draft:
        its_weights = _fingerprint(draft.folder, plan.cache.folder, draft.weights_url)
        facts["draft"] = [its_weights, read_json(draft.folder / "config.json")]
    weights = _fingerprint(plan.model.folder, plan.cache.folder, plan.model.weights_url)
    identity = _identify(weights, config, host.dtype, facts)
    return identity, Layout(
        config.num_layers, config.kda_layers, page, snapshot, draft and draft.cache
    )


def describe_checkpoint(
    checkpoint: Path,
    cache: Path,
    dtype: str,
    numerics: Mapping[str, Any] | None = None,
    page_dtype: str | None = None,
    state_dtype: str = "float32",
) -> tuple[Identity, Layout]:
    """Return what a host would tell the cache about our model, for tools that run no host."""
    config = cache_config(raw := read_json(checkpoint / "config.json"))
    facts = {**(numerics or {}), **_activation_facts(raw)}
    heads, size = config.kda.heads, config.kda.head_size
    rows = Array("rows", page_dtype or dtype, (PAGE_TOKENS, config.mla.cache_width))
    state = Array("state", state_dtype, (heads, size, size), split_axis=0)
    history = Array("history", dtype, (config.kda.conv_taps - 1, 3, heads, size), split_axis=2)
    layout = Layout(config.num_layers, config.kda_layers, [rows], [state, history])
    return _identify(_fingerprint(checkpoint, cache), config, dtype, facts), layout


def _activation_facts(raw: Mapping[str, Any]) -> dict[str, str]:
    """A host's own model quantises activations where the config asks. Ours never does."""
    with suppress(K3Error):  # only a host's own model reads this config
        if K3Config.from_dict(raw).quantization.asks_for_quantized_activations:
            return {"activations": "unquantised"}
    return {}


def _has_cache_scales(model: StoredModel) -> bool:
    """Return whether the checkpoint may have scales for an fp8 cache. Without them each is 1."""
    if model.weights_url:
        return True
    folder = model.folder
    names = read_index(folder) if (folder / INDEX).exists() else open_shards(folder)
    return any(_HOST_CACHE_SCALE.search(name) for name in names if ".self_attn." in name)


def _fingerprint(checkpoint: Path, cache: Path, url: str | None = None) -> str:
    return fingerprint_objects(url) if url else fingerprint(checkpoint, cache / "fingerprints")


def _identify(
    weights: str, config: K3Config, dtype: object, numerics: Mapping[str, Any]
) -> Identity:
    """List the settings that change the numbers, as format 1 does."""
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
    return Identity(weights, {**facts, **numerics}, str(dtype).removeprefix("torch."))
