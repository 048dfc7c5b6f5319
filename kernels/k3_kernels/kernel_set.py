"""One implementation of every op, chosen by name."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib import import_module
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from k3_kernels.activation import Activation
from k3_kernels.attn_res import ResidualStream, Sites
from k3_kernels.experts import Expert
from k3_kernels.indexer import Selection
from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.linear import Weight
from k3_kernels.mla import MlaCache
from k3_kernels.routing import Routing
from k3_kernels.sequences import Sequences

KernelName = Literal["reference", "cpu", "triton"]


class KernelsUnavailableError(RuntimeError):
    """A kernel set cannot run here. The message says why."""


class Linear(Protocol):
    def __call__(
        self, x: Tensor, weight: Weight, out_dtype: torch.dtype | None = None
    ) -> Tensor: ...


class PackExperts(Protocol):
    def __call__(
        self, experts: Sequence[Expert], device: torch.device, total: int | None = None
    ) -> Any: ...


def _no_bytes(*arguments: object) -> int:
    return 0


class Scratch(NamedTuple):
    """Bounds the bytes that each op of attention may take on a GPU, at any length of context.

    A host sizes its cache by the peak memory of a pass in which attention cannot run yet.
    """

    kda: Callable[[KdaInputs], int] = _no_bytes
    mla: Callable[[Tensor, Tensor], int] = _no_bytes  # of the query and `kv_b`
    select: Callable[[int, int], int] = _no_bytes  # of the count of tokens and `top_k`


@dataclass(frozen=True, slots=True)
class KernelSet:
    """One function for each op, as specified by the op's package docstring and `reference.py`."""

    name: KernelName
    description: str
    linear: Linear
    rms_norm: Callable[[Tensor, Tensor, float], Tensor]
    activate: Callable[[Tensor, Tensor, Activation], Tensor]
    residual_stream: Callable[[Sites, Tensor, Tensor], ResidualStream]
    kda: Callable[[KdaInputs, KdaWeights, KdaCache, Sequences], Tensor]
    mla: Callable[[Tensor, Tensor, Tensor, Tensor | None, MlaCache, Sequences], Tensor]
    select: Callable[[Tensor, Tensor, Tensor, MlaCache, Sequences, int], Selection]
    route: Callable[[Tensor, Tensor, Routing], tuple[Tensor, Tensor]]
    pack_experts: PackExperts
    run_experts: Callable[[Tensor, Any, Tensor, Tensor, Activation], Tensor]
    scratch: Scratch = Scratch()  # noqa: RUF009
    # Several products of one input, where a set can do better than one `linear` each.
    linears: Callable[[Tensor, Sequence[Weight]], Sequence[Tensor]] | None = None


# Each has `describe(device)`, which raises `KernelsUnavailableError` where the set cannot run.
_RUNTIMES = {"cpu": "k3_kernels.cpu_runtime", "triton": "k3_kernels.triton_runtime"}


def load_kernels(name: KernelName, device: torch.device) -> KernelSet:
    detail = import_module(_RUNTIMES[name]).describe(device) if name in _RUNTIMES else "plain torch"

    def module(op: str) -> Any:
        return import_module(f"k3_kernels.{op}.{name}")

    scratch = Scratch()
    if name == "triton":
        scratch = Scratch(*(module(op).scratch_bytes for op in ("kda", "mla", "indexer")))
    return KernelSet(
        name=name,
        description=f"{name} ({detail})",
        linear=module("linear").linear,
        linears=getattr(module("linear"), "linears", None),
        rms_norm=module("norm").rms_norm,
        activate=module("activation").activate,
        residual_stream=module("attn_res").Stream,
        kda=module("kda").kda,
        mla=module("mla").mla,
        select=module("indexer").select,
        route=module("routing").route,
        pack_experts=module("experts").pack_experts,
        run_experts=module("experts").run_experts,
        scratch=scratch,
    )
