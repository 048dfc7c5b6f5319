"""Counts the bytes that one prefill after another reads from disk, when most experts fit.

    python -m benchmarks.paging.sweeps CHECKPOINT --memory 7GB

It runs with no host. All of the machine's memory is held but `--memory`, so run nothing else.
"""

import argparse
from pathlib import Path

import psutil
import torch

from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.bench.limits import drop_from_memory
from k3_plugin.cli.bench.suite import holding_all_but
from k3_plugin.serving.standalone import Caches, extend, open_model

PROMPT, PREFILLS = 256, 6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--memory", default="7GB", help="to leave free")
    args = parser.parse_args()
    for shard in args.checkpoint.glob("*.safetensors"):
        drop_from_memory(shard)

    with holding_all_but(parse_size(args.memory, "--memory")), torch.inference_mode():
        model, process = open_model(args.checkpoint, kernels="cpu"), psutil.Process()
        for number in range(1, PREFILLS + 1):
            before = process.io_counters().read_bytes
            extend(Caches(model), {0: torch.randint(model.config.vocab_size, (PROMPT,)).tolist()})
            read = process.io_counters().read_bytes - before
            print(f"Prefill {number} read {read / 1e9:.1f} GB.", flush=True)


if __name__ == "__main__":
    main()
