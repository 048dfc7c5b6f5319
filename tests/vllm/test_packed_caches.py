"""The caches of vLLM's own K3.1, which needs a GPU to run. Its specs, views and writer do not."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from k3_plugin import K3Error
from k3_plugin.cache.api import CacheSettings, Layout, TieredCache
from tests.cache.servers import wait_for
from tests.cache.world import IDENTITY, prompt
from tests.hosts.process import run

pytestmark = pytest.mark.vllm
pytest.importorskip("vllm")
BLOCKS, KEY_SIZE = 6, 128
MODEL = SimpleNamespace(num_layers=2, kda_layers={0}, kda=SimpleNamespace(conv_taps=4))
STATE, ROWS, KEYS = (
    f"model.layers.{name}" for name in ("0.self_attn", "1.self_attn.attn", "1.indexer.k_cache")
)
WRITE_INDEX_KEYS = """
import sys, torch
from vllm.models.kimi_k3.nvidia.ops.dsa_indexer import indexer_k_norm_quant_insert
(keys, slots), pages = torch.load(sys.argv[1]), torch.zeros(2, 64, 132, dtype=torch.uint8)
norm, picks = (torch.ones(128), torch.zeros(128)), torch.zeros(3, 4).int()
indexer_k_norm_quant_insert(keys, *norm, 1e-5, slots, pages, picks, 3)
torch.save(pages, sys.argv[1])
"""


class Worker:
    """A KDA layer, and an MLA layer whose rows and index keys lie side by side in each block."""

    def __init__(self, block_size, rows="nvfp4_ds_mla", key_bytes=132):
        from vllm.v1 import kv_cache_interface as kv
        from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager

        from k3_vllm.offload.blocks import Blocks
        from k3_vllm.offload.pools import Share

        common = {"block_size": block_size, "num_kv_heads": 1, "dtype": torch.uint8}
        packing = {
            "cache_dtype_str": rows,
            "kv_quant_mode": kv.get_kv_quant_mode(rows),
            "state_content_bytes": kv.DS_MLA_STATE_CONTENT_BYTES.get(rows),
        }
        specs = {
            ROWS: kv.MLAAttentionSpec(head_size=576, **packing, **common),
            KEYS: kv.MLAAttentionSpec(head_size=key_bytes, **common),
        }
        stride, offset, self.caches = sum(s.page_size_bytes for s in specs.values()), 0, {}
        memory = torch.randint(0x70, (BLOCKS * stride,), dtype=torch.int8)
        for name, spec in specs.items():
            place = kv.KVCacheTensor(len(memory), [name], spec.page_size_bytes, stride, offset)
            layout, offset = kv.KVCacheLayout.BLHNC, offset + spec.page_size_bytes
            (self.caches[name],) = kv.create_kv_cache_views(memory, spec, BLOCKS, layout, place)

        self.state = torch.randn(BLOCKS, 3 + 8, 3 * 4), torch.randn(BLOCKS, 1, 4, 4)
        state = kv.MambaSpec(block_size, ((11, 12), (1, 4, 4)), (torch.float32,) * 2)
        groups = [
            kv.KVCacheGroup(specs, FullAttentionManager.config(), block_size),
            kv.KVCacheGroup({STATE: state}, MambaManager.config(), block_size),
        ]
        module = SimpleNamespace(is_draft_layer=False, kv_cache=self.state)
        text = SimpleNamespace(dsa_config=SimpleNamespace(index_head_dim=KEY_SIZE))
        config = SimpleNamespace(
            compilation_config=SimpleNamespace(
                static_forward_context=dict.fromkeys([STATE, ROWS, KEYS], module)
            ),
            parallel_config=SimpleNamespace(tensor_parallel_size=1),
            cache_config=SimpleNamespace(cache_dtype=rows),
            model_config=SimpleNamespace(hf_text_config=text),
        )
        self.blocks = Blocks(config, groups, self.caches | {STATE: None}, MODEL, Share())
        self.layout = Layout(2, {0}, *self.blocks.contents[:2])

    def open(self, folder):
        cache = TieredCache.open(CacheSettings(folder, 0), IDENTITY, self.layout, logging.root)
        cache.attach(self.blocks.layers, 0, 1, *self.blocks.samples())
        return cache

    def tokens(self, name, table, count):
        return self.caches[name][table].flatten(0, 2)[:count]


@pytest.mark.parametrize(
    ("rows", "key_bytes"), [("nvfp4_ds_mla", 68), ("fp8_ds_mla", 132), ("fp8", 132)]
)
def test_rows_and_index_keys_reach_blocks_of_another_size(tmp_path, rows, key_bytes):
    from k3_vllm.offload import transfers
    from k3_vllm.offload.messages import Transfer

    writer, reader = Worker(128, rows, key_bytes), Worker(192, rows, key_bytes)
    cache = writer.open(tmp_path)
    chain = cache.keys(prompt(1, 2, 3, 4, 5))
    transfers.save(cache, writer.blocks, Transfer("a", chain, {0: [4, 1, 3]}, {1: 2}, ""))
    cache.close()

    cache = reader.open(tmp_path)
    load = transfers.Load(cache, reader.blocks, Transfer("b", chain, {0: [5, 2]}, {1: 1}, ""))
    outcomes = []
    wait_for(lambda: outcomes.append(load.poll()) or outcomes[-1], "the load")
    cache.close()
    assert outcomes[-1].failure is None
    for name in (ROWS, KEYS):
        assert torch.equal(reader.tokens(name, [5, 2], 320), writer.tokens(name, [4, 1, 3], 320))
    assert torch.equal(reader.state[0][1, :3], writer.state[0][2, :3])
    assert torch.equal(reader.state[1][1], writer.state[1][2])


def test_no_two_packings_share_keys():
    kinds = [("nvfp4_ds_mla", 68), ("nvfp4_ds_mla", 132), ("fp8_ds_mla", 132), ("fp8", 132)]
    assert len({IDENTITY.to_json(Worker(64, *kind).layout) for kind in kinds}) == len(kinds)


@pytest.mark.exhaustive
def test_each_tokens_index_key_is_where_vllms_kernel_writes_it(tmp_path):
    """Context parallelism moves single tokens, so it depends on the order inside a page."""
    worker, keys, slots = Worker(128), torch.randn(3, KEY_SIZE), torch.tensor([0, 63, 70])
    torch.save((keys, slots), file := tmp_path / "tensors")
    interpreted = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}  # or vLLM hides Triton
    status, log = run("vllm", "-c", WRITE_INDEX_KEYS, file, env=interpreted)
    assert status == 0, log
    worker.caches[KEYS][2].view(2, 64, 132).copy_(torch.load(file))

    stretch = worker.blocks.stretch(worker.blocks.paged, {0: [2]}, range(128))
    stretch.read()
    views = stretch.views()
    (values,), (scales,) = views["vllm index keys"], views["vllm index scales"]
    found = values[slots].view(torch.float8_e4m3fn).float() * scales[slots].view(torch.float32)
    expected = torch.nn.functional.layer_norm(keys, [KEY_SIZE])
    assert (found - expected).norm() < 0.2 * expected.norm()


@pytest.mark.parametrize(("ranks", "run"), [(1, 1), (2, 1), (8, 1), (3, 16), (4, 128)])
def test_context_parallel_ranks_hold_each_token_once_and_in_order(ranks, run):
    from k3_vllm.offload.pools import Share, find_tokens

    table, dealt = [7, 3, 9, 5, 1, 8, 2, 4, 6], [[] for _ in range(ranks)]
    for token in range(1088):
        dealt[token // run % ranks].append(token)
    for rank, its_tokens in enumerate(dealt):
        found = find_tokens(range(64, 1088), 128, table, 128, Share(rank, ranks, run))
        expected = [
            (token - 64, table[place // 128], place % 128)
            for place, token in enumerate(its_tokens)
            if token >= 128
        ]
        assert np.array_equal(found.T, expected)


def test_c1_a_block_of_several_kernel_pages():
    from k3_vllm.offload.pools import as_runs

    rows = torch.arange(5 * 128 * 7.0).view(5, 128, 7)
    for kernel_page in (16, 64, 128):
        assert torch.equal(as_runs(rows.view(-1, 1, kernel_page, 7), 128).flatten(1, 3), rows)
    for unknown in (rows, rows.view(-1, 2, 32, 7), rows.view(-1, 1, 32, 7)[::2]):
        with pytest.raises(K3Error, match="does not know this host's cache layout"):
            as_runs(unknown, 128)
