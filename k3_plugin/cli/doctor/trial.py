"""Tries the plugin on a host version that it has not been tested with."""

import random
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import httpx
import torch

from k3_plugin.cli.probing.server import Server
from k3_plugin.cli.probing.tiny_checkpoint import tiny_config, write_tiny_checkpoint
from k3_plugin.cli.verify.completions import Completion, complete
from k3_plugin.errors import K3Error
from k3_plugin.hosts import launch
from k3_plugin.serving.standalone import Caches, extend, open_model

_TOLERANCE = 1e-3
_NEW_TOKENS = 8
_START_SECONDS, _RESTORE_SECONDS = 900, 30
_FLAGS = {
    "vllm": "--max-num-batched-tokens 128 --max-num-seqs 8 --kv-cache-memory-bytes 100000000",
    "sglang": "--chunked-prefill-size 128 --max-running-requests 8 --max-total-tokens 8192",
}
_EMPTY_HOSTS_CACHE = {"vllm": "reset_prefix_cache", "sglang": "flush_cache"}
_VARIABLES = {"K3_PLUGIN": "on", "K3_PROJECTIONS": None, "VLLM_SERVER_DEV_MODE": "1"}


def try_host(host: str) -> list[str]:
    """Returns what does not work: nothing, if the host passes."""
    with TemporaryDirectory(prefix="k3-trial-") as scratch:
        try:
            return _find_moves(host, Path(scratch)) or list(_serve(host, Path(scratch)))
        except (K3Error, httpx.HTTPError) as error:
            return [str(error)]


def _find_moves(host: str, scratch: Path) -> list[str]:
    report = scratch / "moves"
    command = [sys.executable, "-m", f"{__package__}.adapter", f"k3_{host}", report]
    with launch.Process(command, _VARIABLES) as process:
        if process.wait(_START_SECONDS):
            raise process.failure(f"could not import {host}")
    return report.read_text().splitlines()


def _serve(host: str, scratch: Path) -> Iterator[str]:
    folder = write_tiny_checkpoint(scratch / "model", tiny_config())
    flags = ["--dtype", "float32", launch.REPORT_CACHE_HITS[host], *_FLAGS[host].split()]
    variables = _VARIABLES | {"K3_CACHE_DIR": str(scratch / "cache")}
    with launch.Server(launch.find_host(host), folder, variables, flags) as process:
        with closing(Server(process.wait_until_ready(_START_SECONDS).url)) as server:
            answers = list(_ask_every_way(host, server))
        if "k3-plugin's model serves" not in process.log:
            raise process.failure("served with a model other than the plugin's")

    model = open_model(folder, torch.float32, "reference")
    for way, prompt, answer in answers:
        logits = extend(Caches(model), {0: prompt + answer.tokens[:-1]})[0][-_NEW_TOKENS:]
        rows = zip(answer.logprobs, logits.log_softmax(-1), strict=True)
        errors = torch.stack([row[t] - value for top, row in rows for t, value in top.items()])
        if not (worst := float(errors.abs().max())) <= _TOLERANCE:
            yield f"a {way} request's log-probabilities are off by {worst:.2g}"


def _ask_every_way(host: str, server: Server) -> Iterator[tuple[str, list[int], Completion]]:
    def ask(prompt: list[int], salt: str = "") -> Completion:
        return complete(server, prompt, _NEW_TOKENS, salt or uuid4().hex)

    rng = random.Random(0)
    short, long, *others = (rng.choices(range(256), k=k) for k in (50, 330, 1, 70, 200))
    yield "solo", short, ask(short)
    yield "chunked", long, ask(long, "stored")
    batch = [short, long, *others]
    with ThreadPoolExecutor(len(batch)) as clients:
        for prompt, answer in zip(batch, clients.map(ask, batch), strict=True):
            yield "batched", prompt, answer

    # The tiered cache writes in the background, and SGLang will not empty its own meanwhile.
    deadline = time.monotonic() + _RESTORE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(0.5)
        emptied = httpx.post(f"{server.root}/{_EMPTY_HOSTS_CACHE[host]}", trust_env=False)
        if emptied.is_success and (answer := ask(long, "stored")).cached:
            yield "restored", long, answer
            return
    raise K3Error("the tiered cache restored nothing")
