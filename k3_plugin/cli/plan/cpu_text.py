"""Puts a CPU machine's plan into words."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from k3_plugin.cli.reporting.text import readable_size as size
from k3_plugin.cli.reporting.text import table

_HEADINGS = [
    ["  K3_PROJECTIONS", "more", "dense", "dense", "experts", "read for", "decode", "prefill"],
    ["", "disk", "weights", "in RAM", "in RAM", "a token", "tokens/s", "tokens/s"],
]


def has_room(disk: Mapping[str, Any]) -> bool:
    return bool(disk["missing_bytes"] <= disk["free_bytes"])


def cpu_as_text(cpu: Mapping[str, Any], args: Namespace) -> Iterator[str]:
    memory, ranks = size(cpu["memory_bytes"]), args.tp * args.pp
    memory += f" (--memory for each of {ranks} ranks)" * bool(args.memory and ranks > 1)
    if not cpu["runs"]:
        yield f"On a CPU, {memory} is too little: it takes {size(cpu['least_memory_bytes'])}."
        return
    whose = "A CPU machine" if args.memory or args.cores else "This machine"
    cores = f"{cpu['cores']} core{'s' * (cpu['cores'] > 1)}"
    chosen = cpu["modes"][cpu["mode"]]
    how = "reading weights from disk as it goes" if chosen["disk_bytes_a_token"] else "from memory"
    yield f"{whose}, with {cores} and {memory} of free memory, runs this model, {how}."
    yield from _disk_as_text(cpu["disk"])
    yield "\n" + table([*_HEADINGS, *(_row(*mode) for mode in cpu["modes"].items())])
    requests = f", and the sum of {args.concurrency:,} requests" * (args.concurrency > 1)
    yield f"\nThe speeds are estimates, for a prompt of {args.prompt:,} tokens{requests}."
    if args.cores:
        yield "They take each core to be as fast as one of this machine's."
    elif args.memory:
        yield "They are this machine's. For another's, give --cores, --bandwidth and --disk-speed."
    yield from cpu["notes"]
    if cpu["mode"] != "exact":
        yield f"{cpu['mode']} rounds the dense weights once, and changes the output a little."
    if (disk := cpu["rounded_disk"]) and disk["missing_bytes"]:
        yield f"It needs {size(disk['missing_bytes'])} for them. {_room(disk)}"
        if not has_room(disk):
            yield "Set K3_ROUNDED_DIR to a folder that has room."
    yield "\nServe it with either of:"
    yield from (f"  {command}" for command in cpu["commands"].values())


def _disk_as_text(disk: Mapping[str, Any]) -> Iterator[str]:
    total, missing = disk["checkpoint_bytes"], disk["missing_bytes"]
    if not missing:
        yield f"The checkpoint's {size(total)} is in {disk['folder']}."
    else:
        part = f", of which {size(missing)} is not there yet" * (missing < total)
        yield f"The checkpoint takes {size(total)} of disk{part}."
        yield _room(disk)
    if speed := disk["bytes_per_second"]:
        yield f"The drive reads {_two_digits(speed / 1e9)} GB/s."


def _room(disk: Mapping[str, Any]) -> str:
    verdict = "" if has_room(disk) else ", which is NOT ENOUGH"
    return f"{disk['folder']} has {size(disk['free_bytes'])} free{verdict}."


def _two_digits(number: float) -> str:
    return f"{float(f'{number:.2g}'):,g}"


def _row(name: str, mode: Mapping[str, Any]) -> list[str]:
    held, experts = mode["held_expert_bytes"], mode["expert_bytes"]
    speeds = (mode[f"{phase}_tokens_per_second"] for phase in ("decode", "prefill"))
    return [
        f"  {name}",
        size(mode["rounded_file_bytes"]) if mode["rounded_file_bytes"] else "none",
        size(mode["dense_bytes"]),
        "yes" if mode["holds_dense"] else "NO",
        "all" if held == experts else f"{100 * held // experts}%",
        size(mode["disk_bytes_a_token"]) if mode["disk_bytes_a_token"] else "nothing",
        *("unknown" if speed is None else _two_digits(speed) for speed in speeds),
    ]
