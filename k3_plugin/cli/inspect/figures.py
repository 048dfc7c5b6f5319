"""Draws what was observed as one page."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import Any

from k3_plugin.cli.reporting.page import Cell, Html, heat_map, page, section, tag

Rows = Sequence[Mapping[str, Any]]


def draw(model: str, pieces: Sequence[str], seen: Mapping[str, Any], block: int | None) -> str:
    """`pieces` are the prompt's tokens as text, and `block` the layers in an AttnRes block."""
    tall = [_attn_res(seen["attn_res"], block)] if block else []
    wide = [*_kda(seen["kda"])] if seen["kda"] else []
    wide += [_experts(seen["experts"])] if seen["experts"] else []
    opening = [
        tag("p", f"The figures cover these {len(seen['tokens']):,} tokens. Hover for values."),
        tag("div", *(tag("span", piece) for piece in pieces), class_="text", id="prompt"),
    ]
    return page(f"Inside {model}", opening, [*tall, tag("div", *wide, class_="stack")])


def _attn_res(sites: Rows, block: int) -> Html:
    banked = len(sites[-1]["weights"]) - 1
    blocks = [f"layers {n}–{n + block - 1}" for n in range(0, (banked - 1) * block, block)]

    def row(site: Mapping[str, Any]) -> tuple[str, list[Cell | None]]:
        cells: list[Cell | None] = [Cell(weight, f"{weight:.0%}") for weight in site["weights"]]
        if site["site"] == "attention" and site["layer"] % block == 0:
            cells.append(None)  # here the running sum is a finished block, about to be banked
        *bank, running = cells
        name = site["site"].replace("_", "-")
        label = name if site["layer"] is None else f"layer {site['layer']} {name}"
        return label, [*bank, *[None] * (banked - len(bank)), running]

    return section(
        "AttnRes weights over depth",
        "How much each site reads from the embedding, from each earlier block's sum, and from the "
        "running sum of its own block.",
        heat_map("", ["embedding", *blocks, "running sum"], map(row, sites)),
    )


def _kda(layers: Rows) -> Iterator[Html]:
    heads = [str(head) for head in range(len(layers[0]["retention"]))]
    most = max(max(layer["median_span"]) for layer in layers)

    def retention(layer: Mapping[str, Any]) -> list[Cell]:
        return [Cell(kept, f"{kept:.1%}") for kept in layer["retention"]]

    def spans(layer: Mapping[str, Any]) -> list[Cell]:
        return [
            Cell(
                math.log1p(span) / math.log1p(most),
                _tokens(span),
                f" tokens; its slowest channel, {_tokens(longest)}",
            )
            for span, longest in zip(layer["median_span"], layer["longest_span"], strict=True)
        ]

    yield section(
        "KDA decay by head",
        "The share of its state that a head keeps from one token to the next. Darker keeps more.",
        heat_map("head", heads, ((f"layer {x['layer']}", retention(x)) for x in layers)),
    )
    yield section(
        "KDA memory span by head",
        "Tokens until decay alone leaves 1/e of a memory, in a head's median channel. The shade is "
        f"logarithmic, up to {_tokens(most)}.",
        heat_map("head", heads, ((f"layer {x['layer']}", spans(x)) for x in layers)),
    )


def _experts(layers: Rows) -> Html:
    most, even = max(max(layer["load"]) for layer in layers), fmean(layers[0]["load"])
    rows = (
        (f"layer {layer['layer']}", [Cell(n / most, str(n), " tokens") for n in layer["load"]])
        for layer in layers
    )
    return section(
        "Expert load",
        f"Tokens sent to each expert. An even load would be {even:.3g}, and the most is {most}.",
        heat_map("expert", [str(n) for n in range(len(layers[0]["load"]))], rows),
    )


def _tokens(span: float) -> str:
    return f"{span:.1f}" if span < 10 else f"{span:,.0f}"
