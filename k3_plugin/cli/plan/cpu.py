"""Works out how one CPU machine would run a model: what stays in memory, and how fast it goes."""

import math
from argparse import Namespace
from dataclasses import replace
from itertools import pairwise, starmap
from typing import Any, get_args

import torch

from k3_kernels.experts.paging import WINDOW_BYTES
from k3_plugin.checkpoint.rounded import Projections
from k3_plugin.cli.plan.drive import Drive
from k3_plugin.cli.plan.footprint import Footprint
from k3_plugin.cli.plan.hosts import HOSTS, Vllm
from k3_plugin.cli.plan.rates import MeasuredRates, Rates, ScaledRates
from k3_plugin.cli.plan.speed import Step, Workload
from k3_plugin.serving.choices import choose_kernels
from k3_plugin.serving.memory import counted_slices, prefill_chunk
from k3_plugin.serving.rounding import rounded_folder
from k3_plugin.serving.settings import Settings, is_set
from k3_plugin.serving.sockets import PROCESS_BYTES
from k3_plugin.system import numa
from k3_plugin.system.machine import thread_count

# vLLM's processes with one rank, apart from weights and caches. SGLang's take 0.7 GB more.
HOST_BYTES = 1_600_000_000
_VLLMS_CHUNK = 2048
_ON_SEVERAL_NODES = (
    "With a cache of this size vLLM runs one rank, which is slow across NUMA nodes. If there are "
    "several, plan again with --ep, and with their number as --tp."
)


def plan_for_cpu(model: Footprint, rank_memory: int, args: Namespace) -> dict[str, Any]:
    ranks = args.tp * args.pp
    memory, layout = rank_memory * ranks, (args.tp, args.pp, args.ep, args.nodes)
    wanted = (model, rank_memory, args.context, args.concurrency, *layout)
    hosts = {name: host(*wanted, on_cpu=True) for name, host in HOSTS.items()}
    caches = args.tp * min(sum(map(sum, host.pools())) for host in hosts.values())
    reserved = HOST_BYTES + (ranks - 1) * PROCESS_BYTES + caches
    reserved += args.tp * model.draft_weight_bytes(args.tp)
    workloads = {
        mode: Workload(model.config, replace(model.numerics, projections=mode), memory - reserved)
        for mode in get_args(Projections)
    }
    least = reserved + min(workloads["exact"].weights.total, WINDOW_BYTES)
    if memory < least:
        return {"runs": False, "memory_bytes": memory, "least_memory_bytes": least}

    drive, notes = Drive.of(model.name), list[str]()
    if formats := model.config.quantization.describe():
        notes.append(formats)
    if ranks == 1 and hosts["vllm"].sizes_cache and (args.cores or len(numa.nodes()) > 1):
        notes.append(_ON_SEVERAL_NODES)
    rates, disk_speed = _rates(model, args, notes), args.disk_speed
    if not disk_speed and any(any(work.disk_bytes(1)) for work in workloads.values()):
        try:
            disk_speed = drive.measure()
        except OSError as error:
            cause = f"The drive under {drive.folder} could not be timed ({error.strerror})."
            notes.append(f"{cause} Give --disk-speed.")

    cores = args.cores or thread_count()

    def describe(work: Workload) -> dict[str, Any]:
        chunk = prefill_chunk(model.config, work.numerics, model.torch_dtype, memory, ranks)
        chunk = max(chunk, _VLLMS_CHUNK)
        decode = prefill = None
        if rates and (disk_speed or not any(work.disk_bytes(1))):
            speed = disk_speed or math.inf
            step = work.step(rates, args.concurrency, args.concurrency, args.prompt)
            decode = args.concurrency / step.seconds(speed, cores)
            chunks = _chunks(work, rates, args.prompt, chunk)
            prefill = args.prompt / sum(step.seconds(speed, cores) for step in chunks)
        return {
            "rounded_file_bytes": _rounded_bytes(work),
            "dense_bytes": work.weights.dense,
            "holds_dense": work.holds_dense,
            "expert_bytes": work.weights.experts,
            "held_expert_bytes": work.held_experts,
            "disk_bytes_a_token": round(sum(work.disk_bytes(args.concurrency)) / args.concurrency),
            "decode_tokens_per_second": decode,
            "prefill_tokens_per_second": prefill,
        }

    modes = {mode: describe(work) for mode, work in workloads.items()}
    chosen = model.numerics.projections
    if not is_set("K3_PROJECTIONS"):  # the first mode whose dense weights fit, or else the smallest
        smallest = min(workloads, key=lambda mode: workloads[mode].weights.dense)
        chosen = next((mode for mode, work in workloads.items() if work.holds_dense), smallest)
    checkpoint = model.checkpoint_bytes()
    # Checkpoints differ a little, in the dtypes of their small tensors.
    missing = checkpoint - drive.stored_bytes if drive.stored_bytes < 0.999 * checkpoint else 0
    return {
        "runs": True,
        "memory_bytes": memory,
        "least_memory_bytes": least,
        "cores": cores,
        "disk": {
            "folder": str(drive.folder),
            "checkpoint_bytes": checkpoint,
            "missing_bytes": missing,
            "free_bytes": drive.free_bytes,
            "bytes_per_second": disk_speed,
        },
        "rounded_disk": _rounded_disk(workloads[chosen], drive, missing),
        "modes": modes,
        "mode": chosen,
        "commands": {name: host.shell_command(0, chosen) for name, host in hosts.items()},
        "notes": notes,
    }


def _rates(model: Footprint, args: Namespace, notes: list[str]) -> Rates | None:
    kernels, fallback = choose_kernels("auto", torch.device("cpu"))
    if fallback:
        notes.append(f"No speed is estimated. {fallback}")
        return None
    threads = 1 if args.cores else thread_count()
    here = MeasuredRates(model.config, kernels, model.torch_dtype, threads)
    return ScaledRates(here, args.cores, args.bandwidth) if args.cores else here


def _chunks(work: Workload, rates: Rates, prompt: int, size: int) -> list[Step]:
    """vLLM stops for a snapshot near a prompt's end, so its last few tokens take another step.

    That step is always counted, though vLLM skips it if the last chunk spans two cache blocks.
    """
    snapshot = (prompt - 1) // Vllm.HIT_UNIT * Vllm.HIT_UNIT
    chunks = starmap(range, pairwise([*range(0, snapshot, size), snapshot, prompt]))
    return [work.step(rates, len(chunk), 1, (chunk.start + chunk.stop) // 2) for chunk in chunks]


def _rounded_disk(work: Workload, checkpoint: Drive, download: int) -> dict[str, Any] | None:
    """Finds the room for a mode's rounded files. Any that are there count as this model's."""
    settings = Settings.from_environment()
    if not work.numerics.rounds_weights or settings.rounds_into_memory:
        return None
    drive = Drive.under(rounded_folder(settings), f"*/{work.numerics.projections}-*")
    return {
        "folder": str(drive.folder),
        "missing_bytes": max(0, _rounded_bytes(work) - drive.stored_bytes),
        "free_bytes": max(0, drive.free_bytes - (download if drive.is_same(checkpoint) else 0)),
    }


def _rounded_bytes(work: Workload) -> int:
    slices = counted_slices(work.config)
    return sum(work.numerics.rounded_bytes(name, part) for name, part, _ in slices)
