"""Counts the bytes that a long prompt reads from disk, in a host's own chunks and in ours.

    python -m benchmarks.paging.prefill FOLDER --hosts vllm .venvs/sglang/bin/sglang

The model, written to FOLDER once, routes as K3 does: 16 of 896 experts. It is narrow, so that the
arithmetic takes seconds. All of the machine's memory is held but `--memory`, so run nothing else.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import psutil

from benchmarks.make_slice import slice_config, write_slice
from k3_plugin.cache.settings import parse_size
from k3_plugin.cli.bench.engine import Engine
from k3_plugin.cli.bench.limits import drop_from_memory
from k3_plugin.cli.bench.suite import holding_all_but
from k3_plugin.hosts.launch import Server, find_host

PROMPT, VOCABULARY = 8192, 8192
OWN_CHUNKS = {
    "vllm": ["--max-num-batched-tokens", 2048],
    "sglang": ["--chunked-prefill-size", 4096],
}


def narrow_config() -> dict[str, Any]:
    config = slice_config(experts=896)
    text = config["text_config"]
    text.update(hidden_size=256, intermediate_size=512, routed_expert_hidden_size=256)
    text.update(num_attention_heads=1, num_key_value_heads=1, q_lora_rank=128)
    text.update(
        moe_intermediate_size=4096, num_shared_experts=0, max_position_embeddings=2 * PROMPT
    )
    text["linear_attn_config"]["num_heads"] = 1
    return config


def bytes_read(server: Server) -> int:
    parent = psutil.Process(server.process.pid)
    return sum(p.io_counters().read_bytes for p in (parent, *parent.children(recursive=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--hosts", nargs="*", type=find_host, default=[])
    parser.add_argument("--memory", default="4.8GB", help="to leave free, for host and weights")
    args = parser.parse_args()
    if not (shard := args.folder / "model.safetensors").exists():
        write_slice(args.folder, narrow_config())
    print(f"The weights take {shard.stat().st_size / 1e9:.1f} GB.")

    with holding_all_but(parse_size(args.memory, "--memory") if args.hosts else None):
        for host in args.hosts:
            for name, flags in {"its own chunks": OWN_CHUNKS[host.name], "ours": []}.items():
                drop_from_memory(shard)
                with Server(host, args.folder, {}, flags) as server:
                    engine = Engine(server.wait_until_ready(), VOCABULARY)
                    before, began = bytes_read(server), time.perf_counter()
                    engine.generate(engine.prompt(PROMPT), 1)
                    read, seconds = bytes_read(server) - before, time.perf_counter() - began
                print(f"{host.name}, {name}: {read / 1e9:.1f} GB in {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
