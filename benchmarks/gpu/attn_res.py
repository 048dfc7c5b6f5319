"""Compares AttnRes kernels over every mixing site of one forward pass."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.gpu import peers
from benchmarks.gpu.case import Case, Trial
from benchmarks.gpu.workloads import EPS, Workloads
from k3_kernels.attn_res.triton import Stream

# Takes the site, the running sum, the pending delta and the bank; updates the sum and the bank.
Mix = Callable[[int, Tensor, Tensor | None, Tensor], Tensor]


def all_sites(make: Workloads, tokens: int, swept: tuple[str, ...] = ()) -> Case:
    sites, embedding, blank_bank = make.attn_res(tokens)
    count = len(sites.appends)
    deltas = [make.activations(*embedding.shape) for _ in range(2)]
    queries, norms = list(sites.queries.to(make.dtype)), list(sites.norm_weights.to(make.dtype))
    ones = torch.ones_like(norms[0])

    def ours() -> Trial:
        running_sum, bank = embedding.clone(), blank_bank.clone()

        def run() -> Tensor:
            stream = Stream(sites, running_sum, bank)
            for site in range(count):
                out = stream.mix(site, deltas[site % 2] if site else None)
            return out

        return Trial(run)

    def peer(mix: Mix) -> Trial:
        """Runs the sites as the hosts do: after an append, the next delta becomes the sum."""
        bank = blank_bank.clone()
        restarts = {s + 1: deltas[(s + 1) % 2].clone() for s in range(count) if sites.appends[s]}
        restarts[0] = embedding.clone()

        def run() -> Tensor:
            running_sum = restarts[0]
            for site in range(count):
                running_sum = restarts.get(site, running_sum)
                out = mix(site, running_sum, None if site in restarts else deltas[site % 2], bank)
            return out

        return Trial(run)

    def add_and_bank(site: int, running_sum: Tensor, delta: Tensor | None, bank: Tensor) -> None:
        if delta is not None:
            running_sum += delta
        if sites.appends[site]:
            bank[:, sites.banked[site]] = running_sum

    def vllm() -> Trial:
        kernel = peers.vllm("attn_res").attn_res

        def mix(site: int, running_sum: Tensor, delta: Tensor | None, bank: Tensor) -> Tensor:
            banked = sites.banked[site]
            written = banked if sites.appends[site] else -1
            weights = (ones, queries[site], norms[site])
            return kernel(running_sum, delta, bank, *weights, banked, written, EPS, EPS)

        return peer(mix)

    def sglang() -> Trial:
        kernel = peers.sglang("srt.layers.attn_residual")._mix_fused
        projections = [peers.with_weight(query) for query in queries]
        score_norm = peers.with_weight(ones, variance_epsilon=EPS)

        def mix(site: int, running_sum: Tensor, delta: Tensor | None, bank: Tensor) -> Tensor:
            add_and_bank(site, running_sum, delta, bank)
            mixed = running_sum
            if banked := sites.banked[site]:
                mixed = kernel(running_sum, bank, banked, projections[site], score_norm)
            return F.rms_norm(mixed, ones.shape, norms[site], EPS)

        return peer(mix)

    def fla() -> Trial:
        kernel = peers.fla("ops.attnres.fused").fused_attnres
        # It wants each source dense, so its bank has the entry first.
        entries = blank_bank.transpose(0, 1).contiguous()

        def mix(site: int, running_sum: Tensor, delta: Tensor | None, bank: Tensor) -> Tensor:
            add_and_bank(site, running_sum, delta, entries.transpose(0, 1))
            sources = [*entries[: sites.banked[site]], running_sum]
            return kernel(queries[site], sources, ones, norms[site], EPS)

        return peer(mix)

    return Case(
        f"AttnRes, {count} sites, {tokens} tokens",
        ours,
        {"vLLM": vllm, "SGLang": sglang, "fla": fla},
        bytes_moved=sum(4 + banked for banked in sites.banked[:-1]) * embedding.nbytes,
        in_graph=tokens <= 512,
        swept=swept,
    )
