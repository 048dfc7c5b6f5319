"""Sums up a layer's output for a fixed input in a few numbers, for later runs to compare with.

The input does not come from the layers before, so a change shows only in the layer that has it.
"""

import random
from typing import Annotated, Literal, get_args

import torch
from msgspec import Meta

from k3_plugin.model.stack import K3Model
from k3_plugin.serving.standalone import Caches

# Reports outlive releases, so these and the input must stay as they are.
Sublayer = Literal["attention", "feed_forward"]
SUBLAYERS, TOKENS, COLUMNS = get_args(Sublayer), 5, 8

_Finite = Annotated[float, Meta(ge=-1e300, le=1e300)]
_Row = Annotated[list[_Finite], Meta(min_length=COLUMNS, max_length=COLUMNS)]
Grid = Annotated[list[_Row], Meta(min_length=TOKENS, max_length=TOKENS)]
Signature = Annotated[dict[Sublayer, Grid], Meta(min_length=len(SUBLAYERS))]


def sign(stage: K3Model) -> Signature:
    ((attention, feed_forward),), width = stage.layers, stage.config.hidden_size
    # Python promises that `random()` never changes, and torch promises nothing.
    rng = random.Random(0)
    values = [[2 * rng.random() - 1 for _ in range(width)] for _ in range(TOKENS)]
    x = torch.tensor(values, dtype=stage.dtype, device=stage.device)
    outputs = attention(x, Caches(stage, 1, TOKENS).advance({0: TOKENS})), feed_forward(x)
    # Sums over columns, so that every output counts.
    sums = (torch.stack([c.sum(1) for c in y.tensor_split(COLUMNS, 1)], 1) for y in outputs)
    return {
        name: [[float(f"{value:.6g}") for value in row] for row in rows.nan_to_num().tolist()]
        for name, rows in zip(SUBLAYERS, sums, strict=True)
    }
