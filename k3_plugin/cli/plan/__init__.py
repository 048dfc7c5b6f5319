"""Say from a config alone what fits, and how to launch it. Exits with 1 if neither host fits.

k3 plan moonshotai/Kimi-K3 --memory 141GB --tp 8 --pp 2 --nodes 2 --context 131072 --concurrency 8
"""

import argparse
import json
from dataclasses import replace

from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.arguments import add_deterministic_argument, count
from k3_plugin.errors import K3Error

_CONTEXT = 32768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint's folder, config.json or hub name")
    parser.add_argument("--memory", help="of each rank, such as 80GiB (default: this machine's)")
    context = f"tokens in a request (default: {_CONTEXT}, or the model's limit if that is less)"
    parser.add_argument("--context", type=count, help=context)
    parser.add_argument("--concurrency", type=count, default=1, help="requests at once (default 1)")
    parser.add_argument("--tp", type=count, default=1, help="tensor-parallel size")
    parser.add_argument("--pp", type=count, default=1, help="pipeline-parallel size")
    parser.add_argument("--ep", action="store_true", help="give each tensor rank whole experts")
    parser.add_argument("--nodes", type=count, default=1, help="machines that share the ranks")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])
    parser.add_argument("--fp8-pages", action="store_true", help="keep MLA's cache in fp8")
    parser.add_argument("--bf16-state", action="store_true", help="keep KDA's state in bf16")
    parser.add_argument(
        "--drafts", type=count, default=0, metavar="N", help="speculate, with N draft tokens a step"
    )
    parser.add_argument("--draft-model", metavar="MODEL", help="speculate, with this DSpark draft")
    add_deterministic_argument(parser)


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cli.plan.footprint import Footprint
    from k3_plugin.cli.plan.report import as_text, make_report
    from k3_plugin.cli.probing.device import default_device, rank_memory
    from k3_plugin.serving.choices import choose

    if (ranks := args.tp * args.pp) % args.nodes:
        raise K3Error(f"--nodes {args.nodes} must divide the {ranks} ranks (--tp times --pp).")
    if args.memory is None:
        memory = rank_memory(default_device(), ranks // args.nodes)
    elif (memory := parse_size(args.memory, "--memory")) < 64_000:
        raise K3Error(f"--memory {args.memory} is only {memory} bytes. Give a unit, as in 80GiB.")
    numerics = choose("cpu", args.deterministic).numerics
    numerics = replace(numerics, fp8_pages=args.fp8_pages, bf16_state=args.bf16_state)
    numerics.check_combination()
    model = Footprint(args.model, args.dtype, numerics, args.drafts, args.draft_model)
    model.check_ranks(args.tp, args.ep, args.pp)
    args.context = args.context or min(_CONTEXT, model.longest_context or _CONTEXT)
    if (limit := model.longest_context) and args.context > limit:
        raise K3Error(f"--context {args.context} is past the model's limit of {limit}.")

    report = make_report(model, memory, args)
    print(json.dumps(report) if args.json else "\n".join(as_text(report, args)))
    return 0 if report["fits"] else 1
