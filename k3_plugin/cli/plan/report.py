"""Gathers the figures of `k3 plan` into one report, and puts it into words."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from k3_plugin.cli.plan.cpu import plan_for_cpu
from k3_plugin.cli.plan.cpu_text import cpu_as_text
from k3_plugin.cli.plan.deployment import USABLE_SHARE
from k3_plugin.cli.plan.footprint import Footprint
from k3_plugin.cli.plan.hosts import HOSTS
from k3_plugin.cli.reporting.text import readable_size as size
from k3_plugin.cli.reporting.text import table

_COLUMNS = {
    "weight": "weights",
    "kda": "KDA state",
    "mla": "MLA cache",
    "speculation": "speculation",
    "total": "total",
}
_IF_A_GPU = (
    "A GPU with that memory could not hold the model, so the exit status is 1.\n"
    "Give --device cpu to plan for a CPU alone, or --device gpu for a layout that fits."
)


def make_report(model: Footprint, memory: int, on_cpu: bool, args: Namespace) -> dict[str, Any]:
    usable, layers = int(memory * USABLE_SHARE), range(model.config.num_layers)
    wanted = (model, usable, args.context, args.concurrency, args.tp, args.pp, args.ep, args.nodes)
    hosts = {name: deployment(*wanted).describe() for name, deployment in HOSTS.items()}
    kda, mla = model.count_layers(layers)
    state, token = kda * model.state_bytes(), mla * model.token_bytes
    return {
        "fits": any(host["fits"] for host in hosts.values()),
        "memory_bytes": memory,
        "usable_bytes": usable,
        "numerics": {"int8": model.numerics.projections == "int8", **vars(model.numerics)},
        "model": {
            "weight_bytes": model.weight_bytes(layers),
            "state_bytes": state,
            "token_bytes": token,
            "sequence_bytes": state + args.context * token,
            "all_mla_sequence_bytes": args.context * len(layers) * model.token_bytes,
        },
        "hosts": hosts,
        "cpu": plan_for_cpu(model, memory, args) if on_cpu else None,
    }


def as_text(report: Mapping[str, Any], args: Namespace) -> Iterator[str]:
    if cpu := report["cpu"]:
        yield from cpu_as_text(cpu, args)
        if cpu["runs"] and not report["fits"]:
            if args.memory and not args.device:
                yield f"\n{_IF_A_GPU}"
            return
        yield "\nOr, with caches of a fixed size:\n" if cpu["runs"] else "\nOn a GPU:\n"
    elif args.device == "cpu":
        yield "On several machines, this plans only for weights that all stay in memory.\n"
    yield from _ranks_as_text(report, args)


def _ranks_as_text(report: Mapping[str, Any], args: Namespace) -> Iterator[str]:
    model, usable = report["model"], report["usable_bytes"]
    hybrid, all_mla = model["sequence_bytes"], model["all_mla_sequence_bytes"]
    projections = report["numerics"]["projections"]
    rounding = f", with {projections} projections, which need a CPU" * (projections != "exact")
    yield f"Weights: {size(model['weight_bytes'])}{rounding}"
    yield (
        f"A sequence: {size(model['state_bytes'])} of KDA state and {size(model['token_bytes'])} "
        f"a token, so {size(hybrid)} at {args.context:,} tokens"
    )
    yield f"With MLA in every layer: {size(all_mla)}, {all_mla / hybrid:.2f} times as much"
    yield f"A rank: {size(usable)} for weights and caches, of {size(report['memory_bytes'])}"
    for name, host in report["hosts"].items():
        verdict = "fits" if host["fits"] else "DOES NOT FIT"
        yield f"\n{name}: {args.concurrency:,} × {args.context:,} tokens {verdict}"
        yield from _host_as_text(host)
    if report["fits"] and args.nodes > 1:
        yield "\nRun one command on each machine, with the first one's address in place of FIRST."


def _host_as_text(host: Mapping[str, Any]) -> Iterator[str]:
    speculates = any(stage["speculation_bytes"] for stage in host["stages"])
    columns = {key: name for key, name in _COLUMNS.items() if speculates or key != "speculation"}
    rows = [["  each rank of", *columns.values()]]
    for stage in host["stages"]:
        sizes = (size(stage[f"{key}_bytes"]) for key in columns)
        rows.append([f"  layers {stage['first_layer']}-{stage['last_layer']}", *sizes])
    yield table(rows)
    if host["max_concurrency"]:
        yield f"  At this context, up to --concurrency {host['max_concurrency']} fits."
    if host["max_context"]:
        yield f"  At this concurrency, up to --context {host['max_context']} fits."
    if host["fits"]:
        yield from (f"  {command}" for command in host["commands"])
    elif layout := host["suggested_layout"]:
        yield f"  It fits with --tp {layout['tp']} --pp {layout['pp']}."
    else:
        yield "  No layout fits. It takes more memory, or a lower context or concurrency."
