"""What SGLang's own DSpark draft lacks on a CPU: attention, quick products and acceptance."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from sglang.srt.arg_groups import choices
from sglang.srt.environ import envs
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from torch import Tensor, nn

from k3_kernels.kernel_set import Linear
from k3_plugin.hosts.draft_head import SharedHead
from k3_plugin.model.draft_attention import attend_block, first_visible
from k3_sglang.compat import dspark as compat
from k3_sglang.cpu.speculation import draft_slots, draw_along_chains
from k3_sglang.speculation.dspark import DRAFT_BACKEND


def fit_draft_to_cpu() -> None:
    choices.add_draft_attention_backend_choices([DRAFT_BACKEND])
    register_attention_backend(DRAFT_BACKEND)(DraftBackend)
    compat.skip_row_moves()
    compat.skip_stream_records()
    compat.find_slots_with(draft_slots)
    compat.after_loading(_use_our_products)
    compat.replace_acceptance(_accept_by_drawing)
    # A draft is accepted if the sampler draws it, so the likeliest token is the best guess.
    envs.SGLANG_DSPARK_USE_GREEDY_DRAFT.set(True)


@dataclass(frozen=True)
class _Product:
    """Stands in for a layer's `quant_method`. Under it, SGLang also skips its fused kernels."""

    linear: Linear

    def apply(self, layer: Any, x: Tensor, bias: None = None) -> Tensor:
        return self.linear(x, layer.weight)


def _use_our_products(draft: nn.Module, head: SharedHead) -> None:
    """Replaces torch's products, which in bf16 are several times slower on most CPUs."""
    product = _Product(head.linear)
    module: Any
    for module in draft.modules():
        if isinstance(module, LinearBase):
            module.quant_method = product
        elif isinstance(module, nn.Linear):
            vars(module)["forward"] = partial(product.apply, module)
        elif hasattr(module, "use_table_qk_norm_rope"):  # a Triton kernel
            module.use_table_qk_norm_rope = False


def _accept_by_drawing(
    *, candidates: Tensor, target_logits: Tensor, sampling_info: Any, past: Tensor, **_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each request's count of accepted drafts, its next token, and no trimmed drafts."""
    widths = torch.full(candidates.shape[:1], candidates.shape[1])
    drawn, kept = draw_along_chains(candidates, widths, target_logits, sampling_info, past)
    accepted = kept.int() - 1
    return accepted, drawn[range(len(drawn)), accepted], torch.zeros_like(accepted)


class DraftBackend(AttentionBackend):
    """Attends each block to the context that SGLang has stored. A block itself is never stored."""

    def __init__(self, runner: Any) -> None:
        super().__init__()
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self.runner_ids = runner.runner_ids

    def init_forward_metadata(self, forward_batch: ForwardBatch) -> None:
        """Prepares nothing: a batch holds all that attention needs."""

    def forward_extend(
        self, q: Tensor, k: Tensor, v: Tensor, layer: RadixAttention, batch: ForwardBatch, **_: Any
    ) -> Tensor:
        stored = self.kv_layers.read(layer.layer_id)
        causal = layer.attn_type == AttentionType.DECODER
        # SGLang's size leaves out the row's own position.
        window = layer.sliding_window_size + 1 if layer.sliding_window_size >= 0 else None
        size = len(q) // batch.batch_size
        blocks = (x.reshape(len(q), -1, layer.head_dim).split(size) for x in (q, k, v))
        requests, lengths = batch.req_pool_indices.tolist(), batch.seq_lens.tolist()
        attended = []
        for request, past, query, keys, values in zip(requests, lengths, *blocks, strict=True):
            start = first_visible(past, window)
            slots = self.req_to_token_pool.req_to_token[request, start:past]
            keys = torch.cat([stored.key()[slots].to(k.dtype), keys])
            values = torch.cat([stored.value()[slots].to(v.dtype), values])
            attended.append(attend_block(query, keys, values, causal, window))
        return torch.cat(attended).flatten(1)
