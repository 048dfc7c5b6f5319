"""Replay a request trace through the real eviction policy, for several store sizes.

k3 cache simulate trace.jsonl.gz --sizes 64GiB 128GiB 512GiB --plot hit-rate.png
"""

import argparse
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.reporting.text import progress, readable_size
from k3_plugin.errors import K3Error

DEFAULT_SIZES = ["32GiB", "128GiB", "512GiB", "2TiB"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", type=Path, help="JSON Lines, plain or gzipped; see docs/cache.md")
    parser.add_argument("--sizes", nargs="+", default=DEFAULT_SIZES, metavar="SIZE")
    parser.add_argument("--token-size", default="27648", help="MLA cache a token (default: K3's)")
    parser.add_argument("--snapshot-size", default="449372160", help="(default: K3's)")
    parser.add_argument("--seed", type=int, default=0, help="for when each conversation starts")
    parser.add_argument("--plot", type=Path, help="write a chart to this PNG, SVG or PDF file")


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cache.admin.simulate import Sizes, hit_rate
    from k3_plugin.cache.admin.traces import PAGE_TOKENS, read_trace
    from k3_plugin.cache.tiers.eviction import ConversationLru, Lru

    if args.plot:
        _check_plot(args.plot)
    budgets = sorted(parse_size(size, "--sizes") for size in args.sizes)
    page_bytes = PAGE_TOKENS * parse_size(args.token_size, "--token-size")
    sizes = Sizes(PAGE_TOKENS, page_bytes, parse_size(args.snapshot_size, "--snapshot-size"))
    requests = read_trace(args.trace, args.seed)

    def replay(budget: int, policy: type[Lru]) -> float:
        label = f"{policy.__name__}, {readable_size(budget)}"
        return hit_rate(progress(requests, label), sizes, budget, policy)

    ours = ConversationLru
    rows = [{"bytes": n, "policy": replay(n, ours), "lru": replay(n, Lru)} for n in budgets]
    unbounded = replay(2**62, Lru)
    if args.json:
        print(json.dumps({"requests": len(requests), "unbounded": unbounded, "sizes": rows}))
    else:
        print(f"     store   policy      LRU   of {len(requests):,} requests' prompt tokens")
        for row in rows:
            print(f"{readable_size(row['bytes']):>10} {row['policy']:8.1%} {row['lru']:8.1%}")
        print(f"{'unbounded':>10} {unbounded:8.1%}")
    if args.plot:
        _plot(args.plot, args.trace.name, rows, unbounded)
    return 0


def _check_plot(path: Path) -> None:
    if not find_spec("matplotlib"):
        raise K3Error("--plot needs matplotlib. Install it, or this package's `plot` extra.")
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not os.access(path.parent, os.W_OK):
        raise K3Error(f"--plot {path} must be a .png, .svg or .pdf file in a writable folder.")


def _plot(path: Path, title: str, rows: list[dict[str, Any]], unbounded: float) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    figure = Figure(figsize=(6, 3.6), dpi=120, layout="constrained")
    axes, budgets = figure.subplots(), [row["bytes"] for row in rows]
    axes.axhline(unbounded, color="grey", linestyle=":", label="unbounded")
    axes.plot(budgets, [row["policy"] for row in rows], "o-", label="k3-plugin")
    axes.plot(budgets, [row["lru"] for row in rows], "s--", label="LRU")
    axes.set_xscale("log", base=2)
    axes.set_xticks(budgets, [readable_size(budget) for budget in budgets])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set(xlabel="store size", ylabel="prompt tokens restored")
    axes.set_title(title, parse_math=False)
    axes.legend()
    figure.savefig(path)
