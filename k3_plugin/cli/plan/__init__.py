"""Say from a config alone what fits, how fast a CPU runs it, and how to launch it.

k3 plan
k3 plan --memory 256GB --cores 32 --bandwidth 200GB --disk-speed 14GB
k3 plan moonshotai/Kimi-K3 --memory 141GB --tp 8 --pp 2 --nodes 2 --context 131072 --concurrency 8
"""

import argparse
import json
from dataclasses import replace
from typing import Any

from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.arguments import add_deterministic_argument, count
from k3_plugin.cli.plan.cpu_text import has_room
from k3_plugin.errors import K3Error

_MODEL, _CONTEXT, _PROMPT = "moonshotai/Kimi-K3", 32768, 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model = f"a checkpoint's folder, config.json or hub name (default: {_MODEL})"
    parser.add_argument("model", nargs="?", default=_MODEL, help=model)
    device = "(default: this machine's, but gpu for several ranks with --memory)"
    parser.add_argument("--device", choices=["cpu", "gpu"], help=device)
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
    cpu = parser.add_argument_group("the speed of a CPU machine (default: measured on this one)")
    cpu.add_argument("--cores", type=count, help="physical cores, on all sockets together")
    cpu.add_argument("--bandwidth", help="of all its memory, a second, as rated: such as 90GB")
    cpu.add_argument("--disk-speed", help="of reading the checkpoint, a second: such as 7GB")
    prompt = f"tokens that the speeds are estimated for (default: {_PROMPT}, or --context if less)"
    cpu.add_argument("--prompt", type=count, help=prompt)


def run(args: argparse.Namespace) -> int:
    import torch

    from k3_plugin.cli.plan.footprint import Footprint
    from k3_plugin.cli.plan.report import as_text, make_report
    from k3_plugin.cli.probing.device import default_device, rank_memory
    from k3_plugin.serving.choices import choose

    if (ranks := args.tp * args.pp) % args.nodes:
        raise K3Error(f"--nodes {args.nodes} must divide the {ranks} ranks (--tp times --pp).")
    args.bandwidth = _size(args.bandwidth, "--bandwidth", "90GB")
    args.disk_speed = _size(args.disk_speed, "--disk-speed", "7GB")
    has_gpu = default_device().type != "cpu"
    on_cpu = _plans_for_cpu(args, has_gpu)
    if _asks_for_speeds(args):
        args.device = "cpu"
    if args.device == "gpu" and not (has_gpu or args.memory):
        raise K3Error("This machine has no GPU. Give the --memory of one, such as 141GB.")
    device = torch.device("cpu") if on_cpu or args.device == "cpu" else default_device()
    memory = _size(args.memory, "--memory", "80GiB") or rank_memory(device, ranks // args.nodes)
    numerics = choose("cpu", args.deterministic).numerics
    numerics = replace(numerics, fp8_pages=args.fp8_pages, bf16_state=args.bf16_state)
    numerics.check_combination()
    model = Footprint(args.model, args.dtype, numerics, args.drafts, args.draft_model)
    model.check_ranks(args.tp, args.ep, args.pp)
    args.context = args.context or min(_CONTEXT, model.longest_context or _CONTEXT)
    if (limit := model.longest_context) and args.context > limit:
        raise K3Error(f"--context {args.context} is past the model's limit of {limit}.")
    args.prompt = args.prompt or min(_PROMPT, args.context)
    if args.prompt > args.context:
        raise K3Error(f"--prompt {args.prompt} is longer than the --context of {args.context}.")

    report = make_report(model, memory, on_cpu, args)
    print(json.dumps(report) if args.json else "\n".join(as_text(report, args)))
    return 0 if report["fits"] or _runs_from_disk(report["cpu"], args) else 1


def _size(text: str | None, flag: str, example: str) -> int | None:
    if text is None:
        return None
    if (size := parse_size(text.removesuffix("/s"), flag)) < 64_000:
        raise K3Error(f"{flag} {text} is only {size} bytes. Give a unit, as in {example}.")
    return size


def _plans_for_cpu(args: argparse.Namespace, has_gpu: bool) -> bool:
    if bool(args.cores) != bool(args.bandwidth):
        raise K3Error("--cores and --bandwidth describe another machine together. Give both.")
    if _asks_for_speeds(args):
        if args.device == "gpu" or args.nodes > 1:
            raise K3Error("Speeds are estimated only for one CPU machine, not for GPUs or --nodes.")
        return True
    if args.nodes > 1:
        return False
    if args.device:
        return bool(args.device == "cpu")
    # GPU clusters are often planned from a machine that has none.
    return not has_gpu and not (args.memory and args.tp * args.pp > 1)


def _asks_for_speeds(args: argparse.Namespace) -> bool:
    return bool(args.cores or args.disk_speed or args.prompt)


def _runs_from_disk(cpu: dict[str, Any] | None, args: argparse.Namespace) -> bool:
    if not (cpu and cpu["runs"]):
        return False
    if args.memory:  # it may be a GPU's, or another machine's, whose disk is not known
        return bool(args.device == "cpu")
    return all(has_room(cpu[drive]) for drive in ("disk", "rounded_disk") if cpu[drive])
