"""The model's shape, read from config.json and checked."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from k3_kernels.activation import Activation
from k3_kernels.formats import COLUMN_UNIT, Format
from k3_kernels.routing import Routing
from k3_plugin.model.fields import Fields
from k3_plugin.model.indexer_config import IndexerConfig, read_indexer
from k3_plugin.model.quantization import Quantization
from k3_plugin.model.quantization_config import read_quantization
from k3_plugin.model.transformers_dialect import in_released_spelling


@dataclass(frozen=True)
class KdaConfig:
    heads: int
    head_size: int
    conv_taps: int
    decay_lower_bound: float | None
    full_rank_gate: bool


@dataclass(frozen=True)
class MlaConfig:
    heads: int
    query_rank: int | None
    latent_rank: int
    nope_size: int
    rope_size: int
    value_size: int
    gated: bool
    indexer: IndexerConfig | None = None

    @property
    def latent_width(self) -> int:
        return self.latent_rank + self.rope_size

    @property
    def cache_width(self) -> int:
        """A token's row holds its latent and then, in K3.1, its index key."""
        return self.latent_width + (self.indexer.head_size if self.indexer else 0)


@dataclass(frozen=True)
class MoeConfig:
    layers: frozenset[int]
    experts: int
    inner_size: int
    shared_experts: int
    latent_size: int | None
    latent_norm: bool
    routing: Routing
    experts_by_layer: tuple[int, ...] = ()  # if they were pruned layer by layer


@dataclass(frozen=True)
class K3Config:
    """Layers count from 0 here, although config.json lists them from 1."""

    num_layers: int
    hidden_size: int
    vocab_size: int
    dense_size: int
    eps: float
    activation: Activation
    residual_block_size: int | None
    tied_head: bool
    has_draft_layers: bool
    kda_layers: frozenset[int]
    kda: KdaConfig
    mla: MlaConfig
    moe: MoeConfig | None  # `moe_at` has a pruned layer's own count of experts
    quantization: Quantization

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "K3Config":
        outer = Fields(raw)
        text = in_released_spelling(
            outer.section("text_config") if "text_config" in outer else outer
        )
        quantization = read_quantization(outer, text)
        text.one_of("mla_use_nope", True)

        num_layers = text.count("num_hidden_layers")
        linear = text.section("linear_attn_config")
        kda_layers, eps = _kda_layers(linear, num_layers), text.number("rms_norm_eps", 1e-6)
        config = cls(
            num_layers=num_layers,
            hidden_size=text.count("hidden_size"),
            vocab_size=text.count("vocab_size"),
            dense_size=text.count("intermediate_size"),
            eps=eps,
            activation=_activation(text),
            residual_block_size=text.optional_count("attn_res_block_size"),
            tied_head=text.flag("tie_word_embeddings"),
            has_draft_layers=text.count("num_nextn_predict_layers", 0, minimum=0) > 0,
            kda_layers=kda_layers,
            kda=KdaConfig(
                heads=linear.count("num_heads"),
                head_size=linear.count("head_dim"),
                conv_taps=linear.count("short_conv_kernel_size", minimum=2),
                decay_lower_bound=linear.optional_number("gate_lower_bound", sign=-1),
                full_rank_gate=linear.flag("use_full_rank_gate"),
            ),
            mla=MlaConfig(
                heads=text.count("num_attention_heads"),
                query_rank=text.optional_count("q_lora_rank"),
                latent_rank=text.count("kv_lora_rank"),
                nope_size=text.count("qk_nope_head_dim"),
                rope_size=text.count("qk_rope_head_dim", minimum=0),
                value_size=text.count("v_head_dim"),
                gated=text.flag("mla_use_output_gate"),
                indexer=read_indexer(outer, text, frozenset(range(num_layers)) - kda_layers, eps),
            ),
            moe=_moe(outer, text, num_layers),
            quantization=quantization,
        )
        _check_packed_widths(text, config)
        return config

    @property
    def num_mla_layers(self) -> int:
        return self.num_layers - len(self.kda_layers)

    def moe_at(self, layer: int) -> MoeConfig | None:
        if not (moe := self.moe) or layer not in moe.layers:
            return None
        return replace(moe, experts=moe.experts_by_layer[layer]) if moe.experts_by_layer else moe

    def moe_of(self, name: str) -> MoeConfig | None:
        """Returns the mixture that a weight is a routed expert's in, given its short name."""
        return self.moe_at(int(name.split(".")[1])) if ".experts." in name else None

    def expert_formats(self, layer: int) -> list[Format | None]:
        """Returns the formats to expect of a layer's experts: their gate's, up's and down's."""
        first = f"layers.{layer}.block_sparse_moe.experts.0"
        return [self.quantization.expected_format(f"{first}.{w}") for w in ("w1", "w3", "w2")]

    def banked_before(self, layer: int) -> int:
        """How many AttnRes bank entries exist when `layer` starts."""
        return -(-layer // self.residual_block_size) if self.residual_block_size else 0


def _activation(text: Fields) -> Activation:
    if text.one_of("hidden_act", "silu", "situ") == "silu":
        return Activation()
    return Activation(
        gate_cap=text.number("activation_situ_beta", 1.0),
        up_cap=text.optional_number("activation_situ_linear_beta"),
    )


def _kda_layers(linear: Fields, num_layers: int) -> frozenset[int]:
    listed: Counter[int] = Counter()
    for name in ("kda_layers", "full_attn_layers"):
        layers = linear.get(name)
        if not isinstance(layers, list | tuple):
            linear.refuse(name, f"must be a list of layer numbers, not {layers!r}")
        if wrong := [n for n in layers if type(n) is not int or not 1 <= n <= num_layers]:
            linear.refuse(name, f"holds {wrong}, but layers count from 1 to {num_layers}")
        listed.update(layers)

    both = "kda_layers and full_attn_layers"
    if repeated := sorted(n for n, times in listed.items() if times > 1):
        linear.refuse(both, f"overlap: layers {repeated} are listed more than once")
    if len(listed) < num_layers:
        first = next(n for n in range(1, num_layers + 1) if n not in listed)
        linear.refuse(both, f"leave a gap: layer {first} of {num_layers} is in neither")
    return frozenset(n - 1 for n in linear.get("kda_layers"))


def _moe(outer: Fields, text: Fields, num_layers: int) -> MoeConfig | None:
    if "num_experts" not in text:
        return None
    text.one_of("moe_router_activation_func", "sigmoid")
    experts = text.count("num_experts")
    first, period = (
        text.count("first_k_dense_replace", 0, minimum=0),
        text.count("moe_layer_freq", 1),
    )
    latent_size = text.optional_count("routed_expert_hidden_size")
    layers = [n for n in range(first, num_layers) if n % period == 0]
    routing = _routing(text, experts)
    return MoeConfig(
        layers=frozenset(layers),
        experts=experts,
        inner_size=text.count("moe_intermediate_size"),
        shared_experts=text.count("num_shared_experts", 0, minimum=0),
        latent_size=latent_size,
        latent_norm=latent_size is not None and text.flag("latent_moe_use_norm"),
        routing=routing,
        experts_by_layer=_experts_by_layer(outer, text, num_layers, layers, routing),
    )


def _experts_by_layer(
    outer: Fields, text: Fields, num_layers: int, layers: list[int], routing: Routing
) -> tuple[int, ...]:
    """Reads the counts that a pruning tool left, in any of the ways that such tools write them."""
    name = "n_routed_experts_per_layer"
    if name not in (owner := text if name in text else outer):
        return ()
    given, counts = owner.get(name), dict.fromkeys(layers, text.count("num_experts"))
    if type(given) is int:
        counts = dict.fromkeys(layers, given)
    elif isinstance(given, Mapping) and set(map(str, given)) <= set(map(str, layers)):
        counts |= {int(layer): count for layer, count in given.items()}
    elif isinstance(given, list | tuple) and len(given) == len(layers):
        counts = dict(zip(layers, given, strict=True))
    elif isinstance(given, list | tuple) and len(given) >= num_layers:  # draft layers may follow
        counts = {layer: given[layer] for layer in layers}
    else:
        owner.refuse(
            name,
            f"must list a count for each of the {num_layers} layers or of the {len(layers)} that "
            "have experts, or map the numbers of those, from 0, to counts",
        )
    groups, top_k = routing.groups, routing.top_k
    for layer, count in counts.items():
        if type(count) is not int or count // groups * routing.top_groups < top_k:
            owner.refuse(name, f"gives layer {layer} {count!r} experts, but a token needs {top_k}")
        if groups > 1 and (count % groups or count < 2 * groups):
            owner.refuse(name, f"gives layer {layer} {count} experts, not {groups} equal groups")
    return tuple(counts.get(layer, 0) for layer in range(num_layers))


def _check_packed_widths(text: Fields, config: K3Config) -> None:
    if not (moe := config.moe):
        return
    width = "routed_expert_hidden_size" if moe.latent_size else "hidden_size"
    for layer in moe.layers:
        columns = (width, width, "moe_intermediate_size")
        for name, format in zip(columns, config.expert_formats(layer), strict=True):
            if format and text.count(name) % COLUMN_UNIT:
                text.refuse(name, f"must be a multiple of {COLUMN_UNIT} for {format} experts")


def _routing(text: Fields, experts: int) -> Routing:
    groups = text.count("num_expert_group", 1)
    top_groups = min(text.count("topk_group", 1), groups)
    if top_groups == groups:
        groups = top_groups = 1
    elif experts % groups or experts < 2 * groups:
        text.refuse(
            "num_expert_group", f"must split the {experts} experts into equal groups of 2 or more"
        )
    top_k, eligible = text.count("num_experts_per_token"), experts // groups * top_groups
    if top_k > eligible:
        text.refuse(
            "num_experts_per_token", f"is {top_k}, but a token chooses among {eligible} experts"
        )
    return Routing(
        top_k=top_k,
        scale=text.number("routed_scaling_factor", 1.0),
        renormalize=text.flag("moe_renormalize", True) and top_k > 1,
        groups=groups,
        top_groups=top_groups,
    )
