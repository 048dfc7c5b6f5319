"""The model classes that SGLang builds. They translate, and hold no maths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.distributed import get_pp_indices
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.managers.mm_utils import pad_mm_tokens, prepare_mm_inputs
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, PPProxyTensors
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_parallel, get_server_args
from torch import Tensor, nn

from k3_plugin.hosts.draft_head import SharedHead
from k3_plugin.model.parallel import Collectives, GroupRank, Placement
from k3_plugin.model.stack import K3Model
from k3_plugin.model.step import Residual
from k3_plugin.model.taps import Taps
from k3_plugin.serving.loading import load_rank, reload_refused
from k3_plugin.serving.ranks import connect
from k3_sglang import logger
from k3_sglang.backends import SglangStep
from k3_sglang.compat.logits import HeadLogitsProcessor
from k3_sglang.plan import read_plan

# SGLang's graph runner keeps buffers under these names for what one stage passes to the next.
RUNNING_SUM, BANK = "hidden_states", "attn_res_bank"


class KimiLinearForCausalLM(nn.Module):
    core: K3Model
    encode_image: Any
    takes_images = False
    tapped_layers: Sequence[int] = ()  # those whose outputs a draft reads

    def __init__(self, config: Any, quant_config: None = None, prefix: str = "") -> None:
        super().__init__()
        self.config = config
        self.plan = read_plan(resolving_view(get_server_args()))
        self.k3_config, self.device = self.plan.model.config, torch.get_default_device()
        parallel = get_parallel()
        self.start_layer, self.end_layer = get_pp_indices(
            self.k3_config.num_layers, parallel.pp_rank, parallel.pp_size
        )
        self.placement = Placement(
            layers=range(self.start_layer, self.end_layer),
            tensor=GroupRank(parallel.tp_rank, parallel.tp_size),
            expert_groups=parallel.moe_ep_size,
        )
        self.logits_processor = HeadLogitsProcessor(config.get_text_config())

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> None:
        """Maps the checkpoint itself. SGLang's stream, which would read it all, never starts."""
        if hasattr(self, "core"):
            raise reload_refused()
        args, tensor = resolving_view(get_server_args()), get_parallel().tp_group
        hosts_own = Collectives(tensor.all_reduce, tensor.all_gather)
        self.core, self.encode_image = load_rank(
            self.plan,
            self.placement,
            self.device,
            connect(self.plan, hosts_own, tensor.cpu_group, logger),
            logger,
            images=self.takes_images and not (args.language_model_only or args.disable_multimodal),
        )

    @torch.no_grad()
    def forward(
        self,
        input_ids: Tensor,
        positions: Tensor,
        forward_batch: ForwardBatch,
        input_embeds: Tensor | None = None,
        pp_proxy_tensors: PPProxyTensors | None = None,
    ) -> LogitsProcessorOutput | PPProxyTensors:
        verifies = forward_batch.forward_mode.is_target_verify()
        if verifies and not self.tapped_layers:  # a draft model's chains have no padding
            return self._verify(input_ids, forward_batch)
        prefills = not (verifies or forward_batch.forward_mode.is_decode())
        if self.takes_images and prefills and forward_batch.contains_mm_inputs():
            input_embeds = prepare_mm_inputs(input_ids, forward_batch, self, {}, self)
        inputs: Tensor | Residual
        if not self.core.is_first:
            inputs = self._received(pp_proxy_tensors)
        elif input_embeds is not None:
            inputs = input_embeds.to(self.core.dtype, copy=True)
        else:
            inputs = self.core.embed(input_ids)

        taps = Taps(self.tapped_layers, mixed=True)
        outputs = self.core(inputs, _current_step(), taps)
        if not isinstance(outputs, Residual):
            head, states = self.core.head, taps.states or None
            return self.logits_processor(input_ids, outputs, head, forward_batch, states)
        bank = {BANK: outputs.bank} if self.k3_config.residual_block_size else {}
        return PPProxyTensors({RUNNING_SUM: outputs.running_sum, **bank})

    def _verify(self, input_ids: Tensor, batch: ForwardBatch) -> LogitsProcessorOutput:
        """Runs each request's chain of drafts, without the padding that follows it."""
        width, lengths = batch.spec_info.draft_token_num, batch.spec_info.chain_lengths
        rows = [row * width + depth for row, count in enumerate(lengths) for depth in range(count)]
        real = torch.tensor(rows).to(input_ids.device, non_blocking=True)
        hidden = self.core(self.core.embed(input_ids[real]), _current_step())
        assert isinstance(hidden, Tensor), "a pipeline cannot speculate"
        logits = self.core.head(hidden)
        padded = logits.new_zeros(len(input_ids), logits.shape[1]).index_copy_(0, real, logits)
        return self.logits_processor(input_ids, padded, lambda logits: logits, batch)

    def set_dspark_layers_to_capture(self, layer_ids: Sequence[int]) -> None:
        self.tapped_layers = layer_ids

    def get_input_embeddings(self) -> "_Embeddings":
        return _Embeddings(self.core, self.k3_config.vocab_size)

    @property
    def lm_head(self) -> SharedHead:
        return SharedHead(self.core)

    def _received(self, tensors: PPProxyTensors) -> Residual:
        running_sum = tensors[RUNNING_SUM]
        if self.k3_config.residual_block_size:
            return Residual(running_sum, tensors[BANK])
        return Residual(running_sum, running_sum[:, None][:, :0])


def _current_step() -> SglangStep:
    backends = get_attn_backend()
    return SglangStep(backends.full_attn_backend, backends.linear_attn_backend)


@dataclass(frozen=True)
class _Embeddings:
    """Stands in for `nn.Embedding`, as far as SGLang uses one."""

    core: K3Model
    num_embeddings: int

    def __call__(self, ids: Tensor) -> Tensor:
        return self.core.embed(ids)


class KimiK3ForConditionalGeneration(KimiLinearForCausalLM):
    takes_images = True

    def pad_input_ids(self, input_ids: Any, mm_inputs: Any) -> Any:
        return pad_mm_tokens(input_ids, mm_inputs)

    def get_image_feature(self, items: Iterable[Any]) -> Tensor:
        return torch.cat([self.encode_image(item.feature, item.grid) for item in items])

    @property
    def pp_group(self) -> Any:
        return get_parallel().pp_group


class KimiK31ForConditionalGeneration(KimiK3ForConditionalGeneration):
    """Serves K3.1. It needs no code here, as the model reads the indexer from the config."""


EntryClass = [
    KimiLinearForCausalLM,
    KimiK3ForConditionalGeneration,
    KimiK31ForConditionalGeneration,
]
