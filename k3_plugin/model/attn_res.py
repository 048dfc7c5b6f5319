"""Loads the weights of a stage's AttnRes sites: two in each layer, and one before the head."""

import torch
from torch import Tensor

from k3_kernels.attn_res import Sites
from k3_plugin.model.source import Source


def read_sites(source: Source) -> Sites:
    config, layers = source.config, source.placement.layers
    block = config.residual_block_size

    sites: list[tuple[str, str, bool]] = []
    for layer in layers:
        at = f"layers.{layer}"
        opens_block = block is not None and layer % block == 0
        sites.append((f"{at}.self_attention_res", f"{at}.input_layernorm", opens_block))
        sites.append((f"{at}.mlp_res", f"{at}.post_attention_layernorm", False))
    if layers.stop == config.num_layers:
        sites.append(("output_attn_res", "norm", False))

    def query(site: str) -> Tensor:
        if block is None:  # with an empty bank, any query gives a plain residual
            return torch.zeros(config.hidden_size, dtype=torch.float32, device=source.device)
        return source.fp32(f"{site}_norm.weight") * source.fp32(f"{site}_proj.weight")[0]

    return Sites(
        queries=torch.stack([query(site) for site, _, _ in sites]),
        norm_weights=torch.stack([source.fp32(f"{norm}.weight") for _, norm, _ in sites]),
        appends=tuple(appends for _, _, appends in sites),
        eps=config.eps,
        banked_before=config.banked_before(layers.start),
    )
