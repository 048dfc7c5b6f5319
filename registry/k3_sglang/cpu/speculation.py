"""Does in torch what SGLang's n-gram worker asks of Triton and `sgl_kernel`, for chains of drafts.

SGLang's sampler draws a token at each position of a draft, as it would in plain decoding. A draft
token is accepted if it is the token drawn before it. So the output has the model's distribution,
and a seeded request gets the tokens that it would get with no speculation.
"""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.sampler import Sampler
from sglang.srt.mem_cache.allocation import get_last_loc_torch
from sglang.srt.speculative import spec_utils
from sglang.srt.speculative.eagle_worker_common import TreeAccept
from torch import Tensor

from k3_plugin.errors import K3Error
from k3_plugin.hosts.reach import patches, stands_in_for

_TREE_KERNELS = "sglang.kernels.ops.speculative.reconstruct_tree"


def find_compiler() -> None:
    """Puts ninja on the path. SGLang compiles its n-gram index with it, at first use."""
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    if missing := [
        name for name in ("ninja", os.environ.get("CXX", "c++")) if not shutil.which(name)
    ]:
        raise K3Error(f"--speculative-algorithm NGRAM needs {' and '.join(missing)} on the path.")


@stands_in_for(f"{_TREE_KERNELS}:reconstruct_indices_from_tree_mask_func")
def replace_tree_kernels() -> Any:
    """Lets SGLang's n-gram worker be imported. The module that this replaces needs `sgl_kernel`."""
    return _link_chains


def speculate_without_native_kernels() -> None:
    replace_tree_kernels()
    _find_last_slots_in_torch()
    _assign_slots_in_torch()
    _accept_by_drawing()


def draft_slots(
    req_pool_indices: Tensor, req_to_token: Tensor, start_offset: Tensor, **step: Any
) -> Tensor:
    positions = start_offset[:, None] + torch.arange(step["draft_token_num"])
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def _link_chains(
    _mask: Tensor,
    past: Tensor,
    positions: Tensor,
    nodes: Tensor,
    children: Tensor,
    siblings: Tensor,
    count: int,
    width: int,
) -> None:
    depth = torch.arange(width)
    positions.copy_((past[:, None] + depth).flatten())
    nodes.copy_(torch.arange(count * width).view(count, width))
    children.copy_((depth + 1).where(depth + 1 < width, -1))
    siblings.fill_(-1)


@patches("sglang.srt.mem_cache.allocation:get_last_loc")
def _find_last_slots_in_torch(_: Any) -> Any:
    return get_last_loc_torch


@patches("sglang.srt.mem_cache.allocation:assign_req_to_token_pool_func")
def _assign_slots_in_torch(_: Any) -> Any:
    def assign(
        requests: Tensor, table: Tensor, starts: Tensor, ends: Tensor, slots: Tensor, _: int
    ) -> None:
        shares = slots.split((ends - starts).tolist())
        for request, start, share in zip(requests.tolist(), starts.tolist(), shares, strict=True):
            table[request, start : start + len(share)] = share

    return assign


def draw_along_chains(
    fed: Tensor, lengths: Tensor, logits: Tensor, sampling: Any, past: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the tokens drawn after each of `fed` [B, width], and how many a request keeps."""
    width = fed.shape[1]
    drawn, accepted = torch.zeros_like(fed), torch.zeros_like(lengths)
    sampler, forced, agreeing = Sampler(), _simulated_drafts(width), lengths > 0
    for depth, scores in enumerate(logits.unflatten(0, (-1, width)).unbind(1)):
        # The sampler overwrites its logits, which the log-probabilities still need.
        column = LogitsProcessorOutput(next_token_logits=scores.clone())
        drawn[:, depth] = sampler(column, sampling, False, [], [], past + depth)
        accepted += agreeing
        agreeing &= depth + 1 < lengths
        if agreeing.any():
            if depth < forced:
                drawn[agreeing, depth] = fed[agreeing, depth + 1]
            agreeing &= drawn[:, depth] == fed[:, depth + 1]
        if not agreeing.any():
            break
    return drawn, accepted


@patches("sglang.srt.speculative.ngram_worker:accept_draft_tree")
def _accept_by_drawing(_: Any) -> Any:
    def accept(batch: Any, logits: Tensor, sampling: Any, *, verify_input: Any, **_: Any) -> Any:
        width, lengths = verify_input.draft_token_num, torch.tensor(verify_input.chain_lengths)
        fed = verify_input.draft_token.view(-1, width)
        drawn, accepted = draw_along_chains(fed, lengths, logits, sampling, batch.seq_lens)
        path = verify_input.retrieve_index.where(torch.arange(width) < accepted[:, None], -1)
        return TreeAccept(
            tokens=drawn.flatten().int(), accept_lens=accepted.int(), accept_index=path.int()
        )

    return accept


def _simulated_drafts(width: int) -> int:
    """Returns how many drafts `SGLANG_SIMULATE_ACC_LEN` lets through unchecked, for timing."""
    mean, method = envs.SGLANG_SIMULATE_ACC_LEN.get(), envs.SGLANG_SIMULATE_ACC_METHOD.get()
    return spec_utils.sample_simulated_acc_len(mean, method, width) - 1 if mean > 0 else 0
