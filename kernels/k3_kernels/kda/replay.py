"""Brings KDA's state up to date with the draft tokens that were accepted.

A state cannot be cut back as pages can, and a copy for each draft position would take 434 MB at
K3's size. So a sequence with drafts is run without writing its slot, and its inputs are kept, which
takes 7 MB a token. Once the host has chosen, the accepted inputs are run again, into the slot.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.sequences import Sequences

Kda = Callable[[KdaInputs, KdaWeights, KdaCache, Sequences], Tensor]


class Replay:
    """One step's drafted sequences, for layers that share their slots. It never reads the device.

    Sequence b of the batch has `new[b]` new tokens, and `rows` are the sequences with drafts.
    """

    def __init__(self, new: Sequence[int], rows: Sequence[int], sequences: Sequences) -> None:
        def on_device(values: Sequence[int]) -> Tensor:
            host = torch.tensor(values, dtype=torch.int32)
            return host.to(sequences.lengths.device, non_blocking=True)

        firsts, counts, drafted = [0, *accumulate(new)], [new[row] for row in rows], set(rows)
        self.rows = on_device(rows)
        self._tentative = on_device([row in drafted for row in range(len(new))])
        self.past = sequences.lengths[self.rows] - on_device(counts)
        self._tokens = on_device([t for row in rows for t in range(firsts[row], firsts[row + 1])])
        self._starts = on_device([0, *accumulate(counts)])
        self._bounds = max(counts), sequences.max_length
        self._layers: list[tuple[Kda, KdaInputs, KdaWeights, KdaCache]] = []

    def verify(
        self,
        kda: Kda,
        inputs: KdaInputs,
        weights: KdaWeights,
        cache: KdaCache,
        sequences: Sequences,
    ) -> Tensor:
        """Runs one layer, leaving the drafted sequences' slots as they were."""
        # These are copies, as a view would hold on to the batch's prompts too.
        q, k, v, decay, beta = (part.index_select(0, self._tokens) for part in inputs[:5])
        # The gate shapes only the output, which a replay drops.
        self._layers.append((kda, KdaInputs(q, k, v, decay, beta, gate=v), weights, cache))
        return kda(inputs, weights, replace(cache, tentative=self._tentative), sequences)

    def commit(
        self,
        accepted: Tensor,
        snapshot_after: Tensor | None = None,
        snapshot_slots: Tensor | None = None,
    ) -> None:
        """Advances the slot of each of `rows` by its first `accepted` new tokens.

        The arguments have an element for each of `rows`. The last two are as in `KdaCache`.
        """
        if not self._layers:
            return
        # Each sequence's rejected tokens follow it as a sequence of length 0, which is padding.
        starts = _interleave(self._starts[:-1], self._starts[:-1] + accepted)
        lengths = _interleave(self.past + accepted)
        sequences = Sequences(torch.cat([starts, self._starts[-1:]]), lengths, 0, *self._bounds)
        slots = _interleave(self._layers[0][3].slots[self.rows])
        snapshots = [x if x is None else _interleave(x) for x in (snapshot_after, snapshot_slots)]
        while self._layers:
            kda, inputs, weights, cache = self._layers.pop()
            kda(inputs, weights, KdaCache(cache.history, cache.state, slots, *snapshots), sequences)


def _interleave(even: Tensor, odd: Tensor | None = None) -> Tensor:
    odd = torch.zeros_like(even) if odd is None else odd
    return torch.stack([even.int(), odd.int()], dim=1).flatten()
