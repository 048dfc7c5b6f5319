"""The model's shape, read from config.json and checked."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from k3_kernels.activation import Activation
from k3_kernels.experts.mxfp4 import GROUP_SIZE
from k3_kernels.routing import Routing
from k3_plugin.model.fields import Fields
from k3_plugin.model.indexer_config import IndexerConfig, read_indexer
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
    mxfp4: bool
    routing: Routing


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
    moe: MoeConfig | None

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any]) -> "K3Config":
        outer = Fields(raw)
        text = in_released_spelling(
            outer.section("text_config") if "text_config" in outer else outer
        )
        text.one_of("mla_use_nope", True)

        num_layers = text.count("num_hidden_layers")
        linear = text.section("linear_attn_config")
        kda_layers, eps = _kda_layers(linear, num_layers), text.number("rms_norm_eps", 1e-6)
        return cls(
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
            moe=_moe(text, num_layers, _is_mxfp4(text if "quantization_config" in text else outer)),
        )

    @property
    def num_mla_layers(self) -> int:
        return self.num_layers - len(self.kda_layers)

    def moe_at(self, layer: int) -> MoeConfig | None:
        return self.moe if self.moe and layer in self.moe.layers else None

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


def _moe(text: Fields, num_layers: int, mxfp4: bool) -> MoeConfig | None:
    if "num_experts" not in text:
        return None
    text.one_of("moe_router_activation_func", "sigmoid")
    experts = text.count("num_experts")
    first, period = (
        text.count("first_k_dense_replace", 0, minimum=0),
        text.count("moe_layer_freq", 1),
    )
    latent_size = text.optional_count("routed_expert_hidden_size")
    if mxfp4:
        for name in (
            "moe_intermediate_size",
            "routed_expert_hidden_size" if latent_size else "hidden_size",
        ):
            if text.count(name) % GROUP_SIZE:
                text.refuse(name, f"must be a multiple of {GROUP_SIZE} for MXFP4 experts")
    return MoeConfig(
        layers=frozenset(n for n in range(first, num_layers) if n % period == 0),
        experts=experts,
        inner_size=text.count("moe_intermediate_size"),
        shared_experts=text.count("num_shared_experts", 0, minimum=0),
        latent_size=latent_size,
        latent_norm=latent_size is not None and text.flag("latent_moe_use_norm"),
        mxfp4=mxfp4,
        routing=_routing(text, experts),
    )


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


def _is_mxfp4(owner: Fields) -> bool:
    """Only routed experts are packed. The `ignore` list is incomplete, so it is not read."""
    if "quantization_config" not in owner:
        return False
    quantization = owner.section("quantization_config")
    quantization.get("quant_method")
    if quantization.one_of("quant_method", "compressed-tensors", "mxfp4") == "compressed-tensors":
        quantization.get("format")
    quantization.one_of("format", "mxfp4-pack-quantized")
    if "config_groups" in quantization:
        groups = quantization.section("config_groups")
        for group in map(groups.section, groups.values):
            weights = group.section("weights")
            weights.one_of("type", "float")
            weights.one_of("num_bits", 4)
            weights.one_of("group_size", GROUP_SIZE)
            weights.one_of("symmetric", True)
            if "input_activations" in group:
                group.refuse(
                    "input_activations", "asks for quantised activations, which are not supported"
                )
    return True
