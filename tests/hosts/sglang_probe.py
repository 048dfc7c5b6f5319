"""Runs inside each SGLang scheduler, and answers the driver's questions about it."""

import json
import sys
import traceback
from importlib import import_module
from pathlib import Path

from tests.hosts import drafts


def run_scheduler(*args, **kwargs):
    from sglang.srt.managers import scheduler

    handle = scheduler.Scheduler.handle_rpc_request

    def handle_ours_too(self, request):
        if request.method != "probe":
            return handle(self, request)
        answer(self, **request.parameters)
        return scheduler.RpcReqOutput(success=True, message="")

    scheduler.Scheduler.handle_rpc_request = handle_ours_too
    scheduler.run_scheduler_process(*args, **kwargs)


def answer(scheduler, function, folder, arguments):
    """A reply carries no value, and only the first rank's arrives, so answers go to files."""
    import torch

    module, _, name = function.rpartition(".")
    try:
        result = {"value": getattr(import_module(module or __name__), name)(scheduler, **arguments)}
    except Exception:
        result = {"error": traceback.format_exc()}
    draft = Path(folder, f"{torch.distributed.get_rank():03}")
    draft.write_text(json.dumps(result))
    draft.rename(draft.with_suffix(".json"))


def fill_caches_with_nan(scheduler):
    runner = scheduler.tp_worker.model_runner
    model, backends = runner.model, runner.attn_backend
    for layer in model.placement.layers:
        if layer in model.k3_config.kda_layers:
            state = backends.linear_attn_backend.state_layer_cache(layer)
            pools = [*state.conv, state.temporal]
        else:
            pools = [backends.kv_layers.read(layer).key()]
        for pool in pools:
            pool.fill_(float("nan"))
    if model.tapped_layers:
        draft = scheduler.draft_worker.draft_model_runner.token_to_kv_pool
        for pool in (*draft.k_buffer, *draft.v_buffer):
            pool.fill_(float("nan"))


def retract_every(scheduler, steps):
    """SGLang's own test switch. None turns it off."""
    module = sys.modules[type(scheduler).__module__]
    module.TEST_RETRACT, module.TEST_RETRACT_INTERVAL = steps is not None, steps


def script_drafts(scheduler, scripts):
    """Offers each draft as SGLang's corpus would, as a tree. With None, they are n-grams again."""
    import numpy as np

    corpus = scheduler.draft_worker.ngram_corpus
    width = corpus.draft_token_num

    def batch_get(requests, tails, lengths):
        tokens, masks = [], []
        for tail, length in zip(tails, lengths, strict=True):
            chain = [tail[-1], *drafts.draft(scripts, tail, length, width - 1)]
            mask = np.eye(width, dtype=np.int64)
            mask[:, 0], mask[: len(chain)] = 1, np.tri(width)[: len(chain)]
            tokens += chain + [0] * (width - len(chain))
            masks.append(mask.ravel())
        return np.array(tokens), np.concatenate(masks)

    vars(corpus).pop("batch_get", None)
    if scripts is not None:
        corpus.batch_get = batch_get


def take_drafts(scheduler):
    """Each draft since the last call, after the place of its anchor."""
    proposer, seen = scheduler.draft_worker._proposer, []

    def propose_and_record(**step):
        proposal = type(proposer).propose(proposer, **step)
        rows = step["batch"].seq_lens.tolist(), proposal.draft_block.draft_tokens.tolist()
        seen.extend([at, *draft] for at, draft in zip(*rows, strict=True))
        return proposal

    earlier = getattr(proposer, "seen", [])
    proposer.propose, proposer.seen = propose_and_record, seen
    return earlier


def geometry(scheduler):
    from sglang.srt.runtime_context import mamba_checkpoint_grid

    page = scheduler.tp_worker.model_runner.page_size
    return {"block": page, "hit_unit": mamba_checkpoint_grid(page)}


def describe(scheduler):
    import torch

    runner = scheduler.tp_worker.model_runner
    placement = runner.model.placement
    (loop,) = [f.name for f in traceback.extract_stack() if f.name.startswith("event_loop_")]
    return {
        "loop": loop,
        "overlap": None
        if loop == "event_loop_pp"
        else "overlap" in loop,  # a pipeline has no choice
        "threads": torch.get_num_threads(),
        "layers": list(placement.layers),
        "row_bytes": [
            runner.attn_backend.kv_layers.read(layer).key()[0].nbytes
            for layer in placement.layers
            if layer not in runner.model.k3_config.kda_layers
        ],
        "expert_groups": placement.expert_groups,
        "tensor_ranks": placement.tensor.ranks,
        "backends": [
            f"{type(backend).__module__}.{type(backend).__name__}"
            for backend in runner.attn_backend.attn_backend_list
        ],
    }
