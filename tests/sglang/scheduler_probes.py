"""Questions for a running scheduler, asked through `Driver.probe`."""

import psutil


def watch_batches(scheduler):
    """Returns the kinds of batch that ran since the last call."""
    if not hasattr(scheduler, "seen"):
        run_batch = scheduler.run_batch

        def watched(batch, *args, **kwargs):
            scheduler.seen.add(batch.forward_mode.name)
            return run_batch(batch, *args, **kwargs)

        scheduler.seen, scheduler.run_batch = set(), watched
    seen, scheduler.seen = scheduler.seen, set()
    return sorted(seen)


def watch_prefills(scheduler):
    """Returns each step's new tokens, lengths and `Prefills`, since the last call."""
    if not hasattr(scheduler, "steps"):
        backend = scheduler.tp_worker.model_runner.attn_backend.full_attn_backend
        prepare = backend.init_forward_metadata

        def watched(batch):
            prepare(batch)
            step = backend.forward_metadata.sequences
            new, lengths = step.query_start.diff().tolist(), step.lengths.tolist()
            scheduler.steps.append((new, lengths, step.prefills))

        scheduler.steps, backend.init_forward_metadata = [], watched
    steps, scheduler.steps = scheduler.steps, []
    return steps


def snapshot_depths(scheduler):
    """Where a chunk of 70 tokens is snapshotted, by the count of tokens before it."""
    from sglang.srt.managers.schedule_batch import prefill_checkpoint_boundary

    return {past: prefill_checkpoint_boundary(past, 70, 64) for past in (191, 192)}


def layers_awaited(scheduler):
    """Asks for every layer's cache, and returns the layers that went through HiCache's wait."""
    from unittest.mock import patch

    runner = scheduler.tp_worker.model_runner
    model, (mla, kda) = runner.model, runner.attn_backend.attn_backend_list
    with patch.object(type(mla.kv_layers), "_wait") as wait:
        for layer in model.placement.layers:
            (kda if layer in model.k3_config.kda_layers else mla).cache(layer)
    return [call.args[0] for call in wait.call_args_list]


def memory(scheduler):
    runner = scheduler.tp_worker.model_runner
    pages, state = runner.token_to_kv_pool, runner.req_to_token_pool.mamba_pool.mamba_cache
    return {
        "context": runner.model_config.context_len,
        "pools": int(pages.get_kv_size_bytes()) + state.temporal.nbytes + state.conv[0].nbytes,
        "resident": psutil.Process().memory_info().rss,
        "sleeps": scheduler.idle_sleeper is not None,
    }


def builtin_models(scheduler):
    from sglang.srt.models.registry import ModelRegistry

    names = ("LlamaForCausalLM", "KimiLinearForCausalLM", "KimiK3ForConditionalGeneration")
    return [ModelRegistry.resolve_model_cls(name)[0].__module__ for name in names]
