"""Draws what `observe` recorded as heat maps on one page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from k3_plugin.cli.reporting.page import Cell, HeatMap, render_page

Records = Sequence[Mapping[str, Any]]


def draw(model: str, prompt: list[str], seen: Mapping[str, Any], block: int | None) -> bytes:
    """Returns the page. `prompt` is each token's text, and `block` the AttnRes block size."""
    tall = [_attn_res(seen["attn_res"], block)] if block else []
    wide = [*_kda(seen["kda"])] if seen["kda"] else []
    wide += [_experts(seen["experts"])] if seen["experts"] else []
    remark = f"These {len(prompt):,} tokens ran with kernels: {seen['kernels']}. Hover for values."
    return render_page(f"Inside {model}", remarks=[remark], stacks=[tall, wide], prompt=prompt)


def _attn_res(sites: Records, block: int) -> HeatMap:
    banked, rows = len(sites[-1]["weights"]) - 1, {}
    for site in sites:
        cells: list[Cell | None] = [Cell(weight, f"{weight:.0%}") for weight in site["weights"]]
        if site["site"] == "attention" and site["layer"] % block == 0:
            cells.append(None)  # here the running sum is a finished block, about to be banked
        *bank, running = cells
        name = site["site"].replace("_", "-")
        label = name if site["layer"] is None else f"layer {site['layer']} {name}"
        rows[label] = [*bank, *[None] * (banked - len(bank)), running]
    blocks = [f"layers {n}–{n + block - 1}" for n in range(0, (banked - 1) * block, block)]
    explanation = (
        "How much each site reads from the embedding, from each earlier block's sum, and from the "
        "running sum of its own block."
    )
    columns = ["embedding", *blocks, "running sum"]
    return HeatMap("AttnRes weights over depth", explanation, columns, rows)


def _kda(layers: Records) -> Iterator[HeatMap]:
    heads = range(len(layers[0]["retention"]))
    most = max(max(layer["median_span"]) for layer in layers)

    def span(median: float, longest: float) -> Cell:
        suffix = f" tokens; its slowest channel, {_tokens(longest)}"
        return Cell(math.log1p(median) / math.log1p(most), _tokens(median), suffix)

    decays, spans = {}, {}
    for layer in layers:
        label = f"layer {layer['layer']}"
        decays[label] = [Cell(kept, f"{kept:.1%}") for kept in layer["retention"]]
        spans[label] = list(map(span, layer["median_span"], layer["longest_span"]))
    explanation = "The share of its state that a head keeps from one token to the next."
    yield HeatMap("KDA decay by head", f"{explanation} Darker keeps more.", heads, decays, "head")
    explanation = (
        "Tokens until decay alone leaves 1/e of a memory, in a head's median channel. The shade is "
        f"logarithmic, up to {_tokens(most)}."
    )
    yield HeatMap("KDA memory span by head", explanation, heads, spans, "head")


def _experts(layers: Records) -> HeatMap:
    loads = [layer["load"] for layer in layers]
    most, widest = max(map(max, loads)), max(loads, key=len)
    evens = sorted(map(fmean, loads))  # they differ if layers were pruned
    even = " to ".join(dict.fromkeys(f"{load:.3g}" for load in (evens[0], evens[-1])))
    rows = {
        f"layer {layer['layer']}": [Cell(n / most, str(n), " tokens") for n in layer["load"]]
        for layer in layers
    }
    note = f"Tokens sent to each expert. An even load would be {even}, and the most is {most}."
    return HeatMap("Expert load", note, range(len(widest)), rows, "expert")


def _tokens(span: float) -> str:
    return f"{span:.1f}" if span < 10 else f"{span:,.0f}"
