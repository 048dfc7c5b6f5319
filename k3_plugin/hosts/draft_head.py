"""Lends our head to a host's draft model. Both hosts' drafts use a head in the same way."""

from torch import Tensor

from k3_plugin.model.stack import K3Model


class SharedHead:
    """Stands in for the host's `ParallelLMHead`, and for that one's `quant_method`."""

    def __init__(self, model: K3Model) -> None:
        self._head, self.quant_method = model.head, self
        self.weight, self.org_vocab_size = model.head.weight, model.head.vocab_size
        self.tp_size = model.placement.tensor.ranks
        self.linear = model.kernels.linear

    def apply(self, _: object, hidden: Tensor, bias: None) -> Tensor:
        return self._head.own_columns(hidden)
