"""The embedding and the head, each split over ranks by token id."""

from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from k3_kernels.formats import Matrix
from k3_plugin.model.source import Source


class Embedding:
    def __init__(self, source: Source) -> None:
        self.weight = source.matrix("embed_tokens")
        self.dtype = source.dtype
        self.vocab_size = source.config.vocab_size
        self.held = source.placement.tensor.of(self.vocab_size)
        self.sharded = source.placement.tensor.ranks > 1
        self.all_reduce = source.collectives.all_reduce

    def __call__(self, ids: Tensor) -> Tensor:
        if not self.sharded:
            return F.embedding(ids, self.weight).to(self.dtype)
        # An id that no rank holds is not masked, so that the lookup fails, as it does on one rank.
        elsewhere = (ids < self.held.start) | (ids >= self.held.stop)
        elsewhere &= (ids >= 0) & (ids < self.vocab_size)
        rows = F.embedding((ids - self.held.start).masked_fill(elsewhere, 0), self.weight)
        return self.all_reduce(rows.to(self.dtype).masked_fill(elsewhere[:, None], 0))


class Head:
    def __init__(self, source: Source) -> None:
        name = "embed_tokens" if source.config.tied_head else "lm_head"
        self.stored = source.dense_matrix(name)
        self.multiplier = source.weight(name) if source.rounded else self.stored
        self.linear = source.kernels.linear
        self.vocab_size = source.config.vocab_size
        self.padding = -(-self.vocab_size // source.placement.tensor.ranks) - self.stored.shape[0]
        self.gather_columns = source.collectives.gather_columns

    @cached_property
    def weight(self) -> Tensor:
        """The head as floats, for a draft model that borrows it."""
        return self.stored.decode() if isinstance(self.stored, Matrix) else self.stored

    def __call__(self, hidden: Tensor) -> Tensor:
        return self.gather_columns(self.own_columns(hidden))[:, : self.vocab_size]

    def own_columns(self, hidden: Tensor) -> Tensor:
        """Returns this rank's logits, padded to the width that every rank's have."""
        logits = self.linear(hidden, self.multiplier, torch.float32)
        return F.pad(logits, (0, self.padding)) if self.padding else logits
