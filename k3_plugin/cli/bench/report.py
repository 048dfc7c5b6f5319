"""Shows a benchmark's report as text, and as a plot."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from k3_plugin.cli.bench.limits import Limits
from k3_plugin.cli.bench.rounds import LIMIT
from k3_plugin.cli.reporting.text import readable_size, table

PEER = "llama.cpp"
_SPECULATION = (
    "a plain step takes {plain_step_seconds:.3f} s, and {undrafted_cost:.3f} times that with "
    "speculation on but no draft",
    "verifying four drafts costs {verifying_cost:.2f} plain steps (this machine's limit is "
    "{least_verifying_cost:.2f}), or about {k3_verifying_cost:.2f} with K3's 896 experts",
    "at {tokens_a_step:.2f} tokens a step, decode is {speed_up:.2f} times as fast, or about "
    "{k3_speed_up:.2f} times with K3's experts",
)


def lines(report: Mapping[str, Any]) -> Iterator[str]:
    machine, engines = report["machine"], report["engines"]
    limits = Limits(*(machine[field] for field in Limits._fields))
    yield f"{machine['cpu']}, {machine['kernels']}: {limits}"
    if report.get("incomplete"):
        yield "This run ended early. A dash marks what was not measured."
    if "memory_bytes" in machine:
        disk = machine["disk_bytes_per_second"] / 1e9
        yield f"{readable_size(machine['memory_bytes'])} of memory, and a disk of {disk:.2f} GB/s"

    if cases := list(report["limit"]):
        rows = [
            [name, *(f"{row[case]:.2f}" if case in row else "-" for case in cases)]
            for name, row in _speeds(report).items()
        ]
        yield "\n" + table([["tokens/s", *cases], *rows]) + "\n"
        if rows := list(_ratio_rows(engines, cases)):
            yield table([["ratio in a round: median (range)", *cases], *rows]) + "\n"

    for name, result in engines.items():
        if "start_seconds" in result:
            yield (
                f"{name}: up in {result['start_seconds']:.0f} s, first token after "
                f"{result['first_token_seconds']:.1f} s more, "
                f"{result['private_bytes'] / 1e9:.2f} GB private, kernels: {result['kernels']}"
            )
        for case, rate in result.get("disk_bytes_per_second", {}).items():
            yield f"{name}: {case} read {rate / 1e9:.2f} GB/s from disk"
        if drafts := result.get("speculation"):
            yield from (f"{name}: {line.format_map(drafts)}" for line in _SPECULATION)
        if overhead := result.get("overhead_seconds"):
            times = "{:.1f} ms ({:.1f}-{:.1f})".format(*(s * 1000 for s in overhead.values()))
            yield f"{name}: a decode step of 93 layers at toy widths takes {times}"
        if split := result.get("ranks"):
            one, two = split["tokens_per_second"].values()
            ratio = "{median:.2f} ({least:.2f}-{most:.2f})".format_map(split["ratio"])
            yield (
                f"{name}: one rank decodes {one:.2f} tokens/s and two {two:.2f}. Within a round, "
                f"two are {ratio} times as fast"
            )
        if pages := result.get("fp8_context"):
            for kind, seconds in pages["step_seconds"].items():
                size, ms = pages["mla_cache_bytes"][kind] / 1e6, seconds * 1000
                yield f"{name}: at 32K, {kind} pages take {size:.0f} MB, and a step {ms:.0f} ms"
            ratio = pages["fp8_time_ratio"]["median"]
            yield f"{name}: within a round, a step with fp8 takes {ratio:.3f} times as long"
        if long := result.get("long_context"):
            steps = ", ".join(f"{s * 1000:.0f} ms at {n}" for n, s in long["step_seconds"].items())
            share = long["mla_share_of_roofline"]
            verdict = f"at {share:.0%} of its roofline" if share else "lost in the noise"
            yield (
                f"{name}: a step takes {steps}, and {long['added_seconds'] * 1000:.1f} ms more "
                f"within a round, so MLA is {verdict}"
            )
            yield (
                f"{name}: the long request added {long['memory_growth_bytes'] / 1e6:.0f} MB, with "
                f"{long['mla_cache_bytes'] / 1e6:.0f} MB of pages, and a short one "
                f"{long['short_memory_growth_bytes'] / 1e6:.0f} MB"
            )
    for name, nats in report.get("divergence", {}).items():
        yield f"{name}: KL from fp32, mean {nats['mean']:.5f}, median {nats['median']:.5f}"


def plot(report: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    speeds, cases = _speeds(report), list(report["limit"])
    limit = speeds.pop(LIMIT)
    figure = Figure((2.3 * len(cases) + 1.6, 0.3 * len(speeds) + 1.2), layout="constrained")
    colours = ["#9aa3ad" if name.startswith(PEER) else "#2f6fc1" for name in speeds]
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for panel, case in zip(panels, cases, strict=True):
        bars = panel.barh(list(speeds), [row[case] for row in speeds.values()], color=colours)
        panel.bar_label(bars, fmt="%.1f", label_type="center", color="white")
        panel.axvline(limit[case], color="#c0392b", linestyle="--")
        panel.set_title(case)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].invert_yaxis()
    figure.supxlabel("tokens/s; dashed: this machine's limit for the weights as released", size=10)
    figure.savefig(path)


def _ratio_rows(engines: Mapping[str, Any], cases: list[str]) -> Iterator[list[str]]:
    cell = "{median:.2f} ({least:.2f}-{most:.2f})".format_map
    for name, result in engines.items():
        ratios = result.get("ratios", {})
        for rival in ratios.get(cases[0], ()):
            cells = (cell(ratios[case][rival]) if case in ratios else "-" for case in cases)
            yield [f"{name} / {rival}", *cells]


def _speeds(report: Mapping[str, Any]) -> dict[str, Mapping[str, float]]:
    rows = {name: result["tokens_per_second"] for name, result in report["engines"].items()}
    return rows | {LIMIT: report["limit"]}
