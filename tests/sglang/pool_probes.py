"""Probes of a scheduler's pools, which they find through SGLang's own objects."""

import hashlib

import torch

PAGE = 64


def entries(scheduler):
    return scheduler.tree_cache.cache_controller.mem_pool_host.entry_map


def model_module(scheduler):
    return type(scheduler.tp_worker.model_runner.model).__module__


def writes_finished(scheduler):
    tree = scheduler.tree_cache
    queued = tree.cache_controller.storage_backend._cache._store.disk_queue
    return scheduler.is_fully_idle() and not tree.ongoing_backup and queued.wait(30)


def scramble(scheduler, seed):
    """Fills every pool, on the device and in RAM. Bytes under 64 are finite in any dtype."""
    generator = torch.Generator().manual_seed(seed + 1000 * torch.distributed.get_rank())
    for entry in entries(scheduler).values():
        pool = entry.host_pool
        in_ram = getattr(pool, "index_k_with_scale_buffer", None)
        in_ram = list(pool.kv_buffer) if in_ram is None else [in_ram]
        for buffer in in_ram + _on_device(entry):
            buffer.view(torch.uint8).random_(64, generator=generator)


def _on_device(entry):
    pool = entry.host_pool
    if entry.name == "mamba":
        return [*pool.temporal_device_layers, *pool.conv_device_layers[0]]
    if entry.name == "draft":
        return [*pool.device_k_buffers, *pool.device_v_buffers]
    paged = pool.packed_device_index_buffers if entry.name == "indexer" else pool.device_kv_buffers
    return list(paged)


def replace_model(scheduler, prefix):
    """Puts in a model that computes nothing. It notes what the pools hold of the first tokens."""
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput

    runner = scheduler.tp_worker.model_runner

    def forward(input_ids, positions, batch, **_):
        table, (request,) = runner.req_to_token_pool, batch.req_pool_indices
        slots, resumed = table.req_to_token[request, :prefix].long(), positions[0] > 0
        places = {
            "kv": slots,
            "indexer": slots[::PAGE] // PAGE,
            "mamba": table.get_mamba_indices(request) if resumed else batch.mamba_track_indices,
        }
        scheduler.seen = {
            name: _digest(buffer[places[name]] for buffer in _on_device(entry))
            for name, entry in entries(scheduler).items()
        }
        return LogitsProcessorOutput(torch.zeros(1, runner.model_config.vocab_size))

    runner.model.forward = forward


def seen_by_model(scheduler):
    return scheduler.seen


def _digest(tensors):
    data = b"".join(tensor.flatten().view(torch.uint8).numpy().tobytes() for tensor in tensors)
    return hashlib.sha256(data).hexdigest()


def second_page(scheduler):
    """Returns the bytes that we take for a page in RAM, and those that SGLang's copies take."""
    from k3_sglang.offload.backend import K3Storage

    theirs = []
    for name in ("kv", "indexer", "draft"):
        if name not in entries(scheduler):
            continue
        pool = entries(scheduler)[name].host_pool
        if name == "indexer":
            theirs.append(pool.get_data_page(PAGE))
        else:
            layers = pool.data_refs if name == "kv" else [*pool.k_data_refs, *pool.v_data_refs]
            theirs += [layer[PAGE : 2 * PAGE] for layer in layers]
    ours = [layer for array in K3Storage.memory[0].page(PAGE).values() for layer in array]
    return _digest(ours), _digest(theirs)
