"""Say from a config alone what fits, and how to launch it. Exits with 1 if neither host fits.

k3 plan moonshotai/Kimi-K3 --memory 141GB --tp 8 --pp 2 --nodes 2 --context 131072 --concurrency 8
"""

import argparse
import json
from pathlib import Path

from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.arguments import count
from k3_plugin.errors import K3Error

_CONTEXT = 32768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint's folder, config.json or hub name")
    parser.add_argument("--memory", help="of each rank, such as 80GiB (default: this machine's)")
    parser.add_argument(
        "--context", type=count, help=f"tokens a request (default: {_CONTEXT}, or the model's most)"
    )
    parser.add_argument(
        "--concurrency", type=count, default=1, help="such requests at once (default: 1)"
    )
    parser.add_argument("--tp", type=count, default=1, help="tensor-parallel size")
    parser.add_argument("--pp", type=count, default=1, help="pipeline-parallel size")
    parser.add_argument("--ep", action="store_true", help="give each tensor rank whole experts")
    parser.add_argument("--nodes", type=count, default=1, help="machines that share the ranks")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float32"])


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cli.plan.deployment import Deployment
    from k3_plugin.cli.plan.fit import make_plan
    from k3_plugin.cli.plan.footprint import Footprint
    from k3_plugin.cli.plan.summary import summary
    from k3_plugin.cli.probing.device import default_device, rank_memory

    if args.memory is None:
        memory = rank_memory(default_device(), max(args.tp * args.pp // args.nodes, 1))
    elif (memory := parse_size(args.memory, "--memory")) < 64_000:
        raise K3Error(f"--memory {args.memory} is only {memory} bytes. Give a unit, as in 80GiB.")
    model = Footprint.of(args.model, args.dtype)
    context = args.context or min(_CONTEXT, model.longest_context or _CONTEXT)
    wanted = Deployment(memory, context, args.concurrency, args.tp, args.pp, args.ep, args.nodes)
    name = str(Path(args.model).parent) if Path(args.model).is_file() else args.model
    plan = make_plan(name, model, wanted)
    print(json.dumps(plan) if args.json else "\n".join(summary(plan, wanted)))
    return 0 if plan["fits"] else 1
