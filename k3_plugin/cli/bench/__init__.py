"""Time a model on this CPU through a real host, beside llama.cpp and the machine's limits.

k3 bench SLICE --llama-cpp llama.cpp/build/bin --gguf slice.gguf --plot speed.png
k3 bench SLICE --cases decode divergence --modes exact int8
"""

import argparse
import json
import sys
from importlib.util import find_spec
from pathlib import Path

from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.arguments import count, output_file
from k3_plugin.cli.bench.cases import CASES, MODES, SPEED_CASES
from k3_plugin.errors import K3Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a checkpoint's folder or hub name")
    parser.add_argument(
        "--hosts",
        nargs="+",
        metavar="HOST",
        help="vllm, sglang or the path of either (default: the one installed)",
    )
    parser.add_argument(
        "--cases",
        nargs="+",
        choices=CASES,
        default=list(SPEED_CASES),
        metavar="CASE",
        help=f"of {', '.join(CASES)} (default: the first four)",
    )
    parser.add_argument(
        "--modes",
        nargs="+",
        choices=MODES,
        default=["exact"],
        metavar="MODE",
        help=f"of {', '.join(MODES)} (default: exact)",
    )
    parser.add_argument("--threads", type=count, help="for every engine (default: usable cores)")
    parser.add_argument("--repeats", type=count, default=3, help="rounds; the median counts")
    parser.add_argument("--memory", help="hold the rest of RAM, so that experts come from disk")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, help="the same model, converted to bf16")
    parser.add_argument("--gguf-q8", type=Path, help="the same model, converted to Q8_0")
    parser.add_argument("--gguf-q4", type=Path, help="the same, with Q4_0 dense weights")
    parser.add_argument("--gguf-q4k", type=Path, help="the same, with Q4_K dense weights")
    parser.add_argument("--plot", type=output_file, metavar="FILE.png")


def run(args: argparse.Namespace) -> int:
    files = {
        "llama.cpp": args.gguf,
        "llama.cpp Q8_0": args.gguf_q8,
        "llama.cpp Q4_0": args.gguf_q4,
        "llama.cpp Q4_K": args.gguf_q4k,
    }
    files = {name: path for name, path in files.items() if path}
    memory = parse_size(args.memory, "--memory") if args.memory else None
    _check(args, list(files.values()), memory)

    from k3_plugin.checkpoint.folder import locate_readable
    from k3_plugin.cli.bench.llama import Llama
    from k3_plugin.cli.bench.report import lines, plot
    from k3_plugin.cli.bench.suite import Suite
    from k3_plugin.hosts.launch import HOSTS, find_host
    from k3_plugin.system.machine import thread_count

    hosts = list(map(find_host, args.hosts or [next(filter(find_spec, HOSTS), HOSTS[0])]))
    threads, model = args.threads or thread_count(), locate_readable(args.model).absolute()
    peers = {name: Llama(args.llama_cpp, path, threads) for name, path in files.items()}
    suite = Suite(model, hosts, args.modes, args.cases, peers, threads, args.repeats, memory)
    try:
        suite.run()
    finally:  # a run that is stopped, or fails, still shows what it has measured
        if report := suite.report:
            print(json.dumps(report) if args.json else "\n".join(lines(report)))
    if args.plot:
        plot(report, args.plot)
    return 0


def _check(args: argparse.Namespace, files: list[Path], memory: int | None) -> None:
    if sys.platform != "linux":
        raise K3Error("k3 bench reads memory use from /proc, so it needs Linux.")
    if bool(args.llama_cpp) != bool(files):
        raise K3Error("--llama-cpp goes with --gguf, --gguf-q8, --gguf-q4 or --gguf-q4k.")
    if missing := [path for path in files if not path.is_file()]:
        raise K3Error(f"{missing[0]} is not a file.")
    if memory is not None and memory < 2**31:
        raise K3Error(f"--memory {args.memory} leaves a host no room. Give 2GiB or more.")
    if args.plot and not (find_spec("matplotlib") and args.plot.suffix in (".png", ".svg")):
        raise K3Error("--plot needs a .png or .svg file, and `pip install k3-plugin[plot]`.")
    if args.plot and not set(args.cases) & set(SPEED_CASES):
        raise K3Error(f"--plot needs one of these cases: {', '.join(SPEED_CASES)}.")
