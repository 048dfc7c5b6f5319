"""Times a decode step of K3's 93 layers at toy widths, which is nearly all overhead."""

from statistics import median

from k3_plugin.cli.bench.engine import Engine
from k3_plugin.cli.probing.tiny_checkpoint import tiny_config

_STEPS = 256
_LAYERS = range(1, 94)
_MLA_LAYERS = [layer for layer in _LAYERS if layer % 4 == 0 or layer == _LAYERS[-1]]

# Has every op of K3's layers, as often as K3 has it.
DEEP_CONFIG = tiny_config(
    num_hidden_layers=len(_LAYERS),
    attn_res_block_size=12,
    first_k_dense_replace=1,
    hidden_act="situ",
    activation_situ_beta=4.0,
    activation_situ_linear_beta=25.0,
    num_experts=8,
    num_experts_per_token=3,
    num_shared_experts=2,
    routed_expert_hidden_size=32,
    latent_moe_use_norm=True,
    q_lora_rank=48,
    mla_use_output_gate=True,
    linear_attn_config={
        "kda_layers": [layer for layer in _LAYERS if layer not in _MLA_LAYERS],
        "full_attn_layers": _MLA_LAYERS,
        "use_full_rank_gate": True,
    },
)


def step_seconds(engine: Engine, repeats: int) -> dict[str, float]:
    """Returns the median, least and most of the rounds' mean times for a step."""
    engine.generate(engine.prompt(1), _STEPS // 8)
    runs = [engine.generate(engine.prompt(1), _STEPS + 1).arrivals for _ in range(repeats)]
    seconds = [(run[-1] - run[0]) / _STEPS for run in runs]
    return {"median": median(seconds), "least": min(seconds), "most": max(seconds)}
