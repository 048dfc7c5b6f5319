"""Runs the slice of K3 from its files, on the Triton kernels and on the reference ones."""

import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.gpu.report import Outcome
from benchmarks.gpu.worker import Item, Work
from benchmarks.make_slice import slice_config, write_slice
from k3_plugin.serving.settings import KernelChoice
from k3_plugin.serving.standalone import Caches, extend, open_model

_CASE = "The slice"
_DECODES = 4


def run(work: Work) -> None:
    if any(record.item == "logits" for record in work.report.records(work.stage)):
        return  # an earlier worker crashed on the last item
    with tempfile.TemporaryDirectory() as folder:
        config, tokens = (_tiny_config(), 14) if work.rehearsal else (slice_config(16), 300)
        # Every expert is active, so rounding cannot make the kernel sets pick different ones.
        write_slice(Path(folder), config)
        load = Item(_CASE, "loading", partial(_load, Path(folder), work.device))
        check = Item(_CASE, "logits", partial(compare, Path(folder), work.device, tokens))
        work.do(iter([load, check]))


def _load(folder: Path, device: torch.device) -> Outcome:
    torch.zeros(1, device=device)  # starting CUDA is no part of loading
    began = time.perf_counter()
    open_model(folder, torch.bfloat16, "triton", device).head.weight[0].cpu()
    figures = {"seconds": time.perf_counter() - began}
    return Outcome("passed", "while tests share the machine", figures)


def compare(folder: Path, device: torch.device, tokens: int) -> Outcome:
    """In bf16, ours may be only a little further from fp32 than the reference kernels are."""
    prompt = torch.randint(500, (tokens,), generator=torch.Generator().manual_seed(0)).tolist()

    def logits(kernels: KernelChoice, dtype: torch.dtype) -> Tensor:
        caches = Caches(open_model(folder, dtype, kernels, device))
        parts = [prompt[:-_DECODES], *([token] for token in prompt[-_DECODES:])]
        return torch.cat([extend(caches, {0: part})[0] for part in parts])

    exact = logits("reference", torch.float32)
    ours, plain = (
        (logits(kernels, torch.bfloat16) - exact).norm(dim=1) / exact.norm(dim=1)
        for kernels in ("triton", "reference")
    )
    agrees = ours.max() < 2 * plain.max() and ours.median() < 1.5 * plain.median()
    detail = (
        f"median error {ours.median():.1e} and worst {ours.max():.1e}, "
        f"against {plain.median():.1e} and {plain.max():.1e} for the reference kernels"
    )
    return Outcome("passed" if agrees else "failed", detail)


def _tiny_config() -> dict:
    config = slice_config(experts=2)
    text = config["text_config"]
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1}
    widths = ("hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank")
    text.update(dict.fromkeys(widths, 64), **heads, routed_expert_hidden_size=64)
    text.update(num_experts_per_token=2, vocab_size=512)
    text["linear_attn_config"].update(num_heads=1)
    return config
