"""A plan, in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from k3_plugin.cli.plan.deployment import Deployment
from k3_plugin.cli.reporting.text import readable_size as size
from k3_plugin.cli.reporting.text import table

_COLUMNS = {
    "weight_bytes": "weights",
    "kda_bytes": "KDA state",
    "mla_bytes": "MLA cache",
    "total_bytes": "total",
}


def summary(plan: Mapping[str, Any], wanted: Deployment) -> Iterator[str]:
    model = plan["model"]
    hybrid, all_mla = model["sequence_bytes"], model["all_mla_sequence_bytes"]
    yield f"Weights: {size(model['weight_bytes'])}"
    yield (
        f"A sequence: {size(model['state_bytes'])} of KDA state and {size(model['token_bytes'])} "
        f"a token, so {size(hybrid)} at {wanted.context:,} tokens"
    )
    yield f"With MLA in every layer: {size(all_mla)}, {all_mla / hybrid:.2f} times as much"
    yield f"A rank: {size(wanted.usable)} for weights and caches, of {size(wanted.memory)}"
    for name, host in plan["hosts"].items():
        yield ""
        yield from _host(name, host, wanted)
    if plan["fits"] and wanted.nodes > 1:
        yield "\nRun one command on each machine, with the first one's address in place of FIRST."


def _host(name: str, host: Mapping[str, Any], wanted: Deployment) -> Iterator[str]:
    verdict = "fits" if host["fits"] else "DOES NOT FIT"
    yield f"{name}: {wanted.concurrency:,} × {wanted.context:,} tokens {verdict}"
    rows = [
        [f"  layers {s['first_layer']}-{s['last_layer']}", *(size(s[key]) for key in _COLUMNS)]
        for s in host["stages"]
    ]
    yield table([["  each rank of", *_COLUMNS.values()], *rows])
    if host["max_concurrency"]:
        yield f"  At this context, up to --concurrency {host['max_concurrency']} fits."
    if host["max_context"]:
        yield f"  At this concurrency, up to --context {host['max_context']} fits."
    if not host["fits"]:
        if layout := host["suggested_layout"]:
            yield f"  It fits with --tp {layout['tp']} --pp {layout['pp']}."
        else:
            yield "  No layout fits. It takes more memory, or a lower context or concurrency."
    yield from (f"  {command}" for command in host["commands"])
