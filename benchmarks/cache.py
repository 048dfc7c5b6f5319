"""The tiered cache's figures. Run it on an idle machine, with FOLDER on the disk to be measured.

python -m benchmarks.cache restore FOLDER
python -m benchmarks.cache remote FOLDER [--server valkey]
python -m benchmarks.cache index FOLDER
python -m benchmarks.cache serving FOLDER --slice SLICE
"""

import argparse
import logging
import os
import random
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
import torch
from blake3 import blake3

from benchmarks.host_engines import ROOT, HostEngine
from k3_plugin.cache.api import Array, CacheSettings, Identity, Layout, PageViews, TieredCache
from k3_plugin.cache.format.arrays import MAX_PAYLOAD_BYTES
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.tiers.eviction import ConversationLru
from k3_plugin.cache.tiers.index import disk_cost
from k3_plugin.cache.transfer.lookup import Lookup
from k3_plugin.cache.transfer.store import Store

STATE = Array("state", "float32", (96, 128, 128), split_axis=0)
HISTORY = Array("history", "bfloat16", (3, 3, 96, 128), split_axis=2)
K3 = Layout(93, range(69), [Array("rows", "bfloat16", (64, 576))], [STATE, HISTORY])
IDENTITY = Identity("0" * 64, {}, "bfloat16")


def open_store(folder: Path, layout: Layout = K3, remote: str | None = None) -> Store:
    endpoints = tuple(filter(None, [os.environ.get("AWS_ENDPOINT_URL")]))
    settings = CacheSettings(folder, 0, 2**60, remote, s3_endpoints=endpoints)
    store = Store(settings, IDENTITY, layout, Metrics(logging.getLogger()))
    store.repair_disk()
    store.flush()
    return store


def seconds(
    work: Callable[[], object], before: Callable[[], object] = int, repeats: int = 5
) -> float:
    def once() -> float:
        before()
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    return median(once() for _ in range(repeats))


def print_row(*cells: str) -> None:
    print("|", " | ".join(cells), "|")


def print_heading(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))


def drop_from_page_cache(folder: Path) -> None:
    for path in folder.rglob("*.k3c"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def measure_restore(folder: Path, args: argparse.Namespace) -> None:
    """One K3 snapshot and 16,384 tokens of pages, beside a plain read and a plain checksum."""
    rows = torch.randn(256, 24, 64, 576, dtype=torch.bfloat16)
    pages = PageViews(lambda index: {"rows": rows[index].unbind(0)})
    snapshot = {
        "state": torch.randn(69, *STATE.shape).unbind(0),
        "history": torch.randn(69, *HISTORY.shape).bfloat16().unbind(0),
    }
    with closing(store := open_store(folder)):
        cache = TieredCache(store)
        cache.attach(range(93), 0, 1, pages.at(0), snapshot)
        cache.save(chain := cache.keys([os.urandom(32) for _ in rows]), pages, snapshot)
        assert store.flush()
        files = list(folder.rglob("*.k3c"))
        size, buffer = (
            sum(path.stat().st_size for path in files),
            np.ones(MAX_PAYLOAD_BYTES, np.uint8),
        )

        def read() -> None:
            for path in files:
                with path.open("rb", buffering=0) as file:
                    file.readinto(buffer.data)

        def restore() -> None:
            assert cache.restore(chain, pages, snapshot).wait()

        targets = [np.ones(path.stat().st_size, np.uint8) for path in files]

        def bare_record(path: Path, target: np.ndarray) -> None:
            blake3((record := np.fromfile(path, np.uint8)).data).digest()
            np.copyto(target, record)

        def bare_loop() -> None:
            """What a restore must do with each byte, and nothing else."""
            with ThreadPoolExecutor(4) as threads:
                list(threads.map(bare_record, files, targets))

        checksum = len(buffer) / seconds(lambda: blake3(buffer.data).digest(), repeats=31)
        print(
            f"{size / 1e6:.0f} MB in {len(files)} records; checksum alone {checksum / 1e9:.2f} GB/s"
        )
        print_heading("From", "Plain read", "Bare loop", "Restore", "Share of the limit")
        for name, before in (
            ("Disk", lambda: drop_from_page_cache(folder)),
            ("The operating system's page cache", read),
        ):
            speeds = [size / seconds(work, before) for work in (read, bare_loop, restore)]
            share = speeds[-1] / min(speeds[0], checksum)
            print_row(name, *(f"{speed / 1e9:.2f} GB/s" for speed in speeds), f"{share:.0%}")


def measure_remote(folder: Path, args: argparse.Namespace) -> None:
    """Another machine's prompt, from a real server on loopback: directly, and 20 ms away."""
    from tests.cache.links import link_in_another_process
    from tests.cache.servers import S3, Valkey

    count, mla, kda = args.tokens // 64, 24 // args.shrink, 69 // args.shrink
    layout = Layout(mla + kda, range(kda), K3.page, K3.snapshot)
    rows = torch.randn(64, mla, 64, 576, dtype=torch.bfloat16)  # pages take turns at these
    pages = PageViews(lambda index: {"rows": rows[index % len(rows)].unbind(0)})
    snapshot = {
        "state": torch.randn(kda, *STATE.shape).unbind(0),
        "history": torch.randn(kda, *HISTORY.shape).bfloat16().unbind(0),
    }
    hashes = [os.urandom(32) for _ in range(count)]

    @contextmanager
    def machine(port: int) -> Iterator[tuple[TieredCache, Store]]:
        os.environ.update({name: at(port, value) for name, value in server.env.items()})
        with (
            tempfile.TemporaryDirectory(dir=folder) as disk,
            closing(store := open_store(Path(disk), layout, at(port, server.url))),
        ):
            cache = TieredCache(store)
            cache.attach(range(mla + kda), 0, 1, pages.at(0), snapshot)
            yield cache, store

    def at(port: int, address: str) -> str:
        return address.replace(f":{server.port}", f":{port}")

    def measure(port: int) -> list[float]:
        """Each run is a new machine's first request."""
        with machine(port) as (cache, _):
            chain = cache.keys(hashes)
            other = cache.keys([os.urandom(32) for _ in hashes])
            prompts = {count: chain, 0: chain[:-30] + other[:30]}
            times = []
            for expected, prompt in (*prompts.items(), (0, other)):
                start = time.perf_counter()
                assert cache.look_up(prompt).wait().restorable == expected
                times.append(time.perf_counter() - start)
            start = time.perf_counter()
            assert cache.restore(chain, pages, snapshot).wait()
            return [*times, time.perf_counter() - start]

    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # the link takes four files a connection
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    (folder / "server").mkdir()
    with (
        {"s3": S3, "valkey": Valkey}[args.server](folder / "server") as server,
        link_in_another_process(server.port, delay=0.02) as far_port,
    ):
        with machine(server.port) as (cache, store):
            chain = cache.keys(hashes)
            for end in range(128, count, 128):
                cache.save(chain[:end], pages, may_wait=True)
            cache.save(chain, pages, snapshot, may_wait=True)
            assert store.flush()
        runs = [[measure(port) for port in (server.port, far_port)] for _ in range(args.runs)]

    size = sum(
        layout.payload_bytes(r) * n for r, n in zip(layout.whole.values(), (count, 1), strict=True)
    )
    print(f"{args.tokens:,} tokens, {size / 1e6:.0f} MB, from {args.server}")
    near, far = np.median(runs, axis=0)
    print_heading("Server", "Delay", "Hit", "Miss, pages stored", "Miss, nothing stored", "Restore")
    ratio = f", {far[-1] / near[-1]:.2f} times as long"
    for delay, (*look_ups, restore), note in (("None", near, ""), ("20 ms", far, ratio)):
        times = (f"{taken * 1e3:.0f} ms" for taken in look_ups)
        print_row(type(server).__name__, delay, *times, f"{restore:.1f} s{note}")


def measure_index(folder: Path, args: argparse.Namespace) -> None:
    """Prompts of 4,096 tokens, listed through the real policy. Only the index is written."""
    rng, chains, listed = random.Random(0), [], 0
    page, state = K3.whole.values()
    regions = [*enumerate([page] * 64, 1), *((64, region) for region in K3.split(state))]
    for target in (100_000, 1_000_000):
        with closing(open_store(folder)) as store, store.disk.folder.writing() as index:
            policy = ConversationLru(index, 2**60)
            while listed < target:
                chains.append(chain := [rng.randbytes(32) for _ in range(64)])
                for depth, region in regions:
                    policy.admit(
                        chain, depth, region, disk_cost(K3.payload_bytes(region)), time.time()
                    )
                listed += len(regions)

        start_up = seconds(lambda: open_store(folder).close(), repeats=21)
        with closing(open_store(folder)) as store:

            def hit(store: Store = store) -> None:
                assert Lookup(store).find(rng.choice(chains)).restorable == 64

            look_up = seconds(hit, repeats=501)
        print(
            f"{listed:,} records: start-up {start_up * 1e3:.1f} ms, look-up {look_up * 1e3:.2f} ms"
        )


def measure_serving(folder: Path, args: argparse.Namespace) -> None:
    """Two engines, with and without the cache, take turns at new prompts. Then one restarts."""
    rng, python = random.Random(0), args.venvs.absolute() / args.host / "bin" / "python"
    tiered = {"K3_CACHE_DIR": str(folder)}

    def prompt(length: int) -> list[list[int]]:
        return [rng.choices(range(8000), k=length)]

    document = prompt(2049)
    with (
        HostEngine(args.host, python, args.slice, {}) as without,
        HostEngine(args.host, python, args.slice, tiered) as cached,
    ):
        rounds = [[engine.run(prompt(200), 8)[0] for engine in (without, cached)] for _ in range(6)]
        cost = median(on / off for off, on in rounds[1:]) - 1
        print(f"with no hits, the cache adds {cost:+.1%} to a request of 200 + 8 tokens")
        recomputed, _ = cached.run(document, 1)
        cached.run(prompt(2), 2)  # SGLang starts its writes with the next steps

    with HostEngine(args.host, python, args.slice, tiered) as restarted:
        restarted.run(prompt(40), 2)  # maps the weights
        drop_from_page_cache(folder)
        restored, tokens = restarted.run(document, 1)
    print(
        f"first token after 2,049: {recomputed:.1f} s recomputed, {restored:.2f} s with {tokens:,} "
        f"restored from disk, {recomputed / restored:.0f}x"
    )


def main() -> None:
    measures = {
        "restore": measure_restore,
        "remote": measure_remote,
        "index": measure_index,
        "serving": measure_serving,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("measure", choices=measures)
    parser.add_argument("folder", type=Path, help="a temporary folder is made inside it")
    parser.add_argument("--slice", type=Path, help="made by benchmarks.make_slice")
    parser.add_argument("--host", default="vllm", choices=["vllm", "sglang"])
    parser.add_argument("--venvs", type=Path, default=ROOT / ".venvs")
    parser.add_argument("--server", default="s3", choices=["s3", "valkey"])
    parser.add_argument("--tokens", type=int, default=131_072)
    parser.add_argument("--shrink", type=int, default=1, help="use 1/N of K3's layers")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    if args.measure == "serving" and not args.slice:
        parser.error("serving needs --slice")
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        measures[args.measure](Path(folder).absolute(), args)


if __name__ == "__main__":
    main()
