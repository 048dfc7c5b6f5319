"""SGLang's logits processor, around our own head."""

from typing import Any

from sglang.srt.layers.logits_processor import LogitsProcessor
from torch import Tensor

from k3_plugin.hosts.reach import inherits
from k3_plugin.model.vocabulary import Head


@inherits("_compute_lm_head")
class HeadLogitsProcessor(LogitsProcessor):
    def __init__(self, config: Any) -> None:
        super().__init__(config, skip_all_gather=True)  # the head gathers its own columns

    def _compute_lm_head(
        self, hidden_states: Tensor, lm_head: Head, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Runs our head. SGLang's product would round the logits to the weights' bf16."""
        return lm_head(hidden_states)
