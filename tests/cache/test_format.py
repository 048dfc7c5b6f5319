"""Format 1, as users have it on disk. Never regenerate the fixture: every release must open it.

It holds the first page of tiny-k3's golden prompt, and the snapshot after it, as vLLM wrote them in
fp32 at tensor-parallel size 2.
"""

import shutil
import struct

import pytest
import torch
from blake3 import blake3

from k3_plugin.cache.api import (
    Array,
    Draft,
    Kind,
    Layout,
    PageViews,
    extend_page_hashes,
    following_tokens,
)
from k3_plugin.serving.cache_identity import describe_checkpoint
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import checkpoints
from tests.cache.world import Node, Rank, ranks_of
from tests.checkpoints import FIXTURES, TINY

STORE = FIXTURES / "cache-format-1"
CASE = checkpoints.golden(TINY)[0]
HASHES = extend_page_hashes([], CASE.prompt)


def resume(folder, numerics):
    """Restores the prompt's first page. Returns the logits after the prompt, and any faults."""
    caches = Caches(open_model(TINY, torch.float32, numerics=numerics))
    page = {"rows": [caches.pages[layer][0, :64] for layer in sorted(caches.pages)]}
    snapshot = {
        "state": [caches.state[layer][0] for layer in sorted(caches.state)],
        "history": [caches.history[layer][0].view(3, 3, 4, 16) for layer in sorted(caches.state)],
    }
    with Node(folder, *describe_checkpoint(TINY, folder, "float32", numerics.key_facts())) as node:
        assert node.find(HASHES).restorable == 1
        cache = node.on(Rank(range(9)))
        assert cache.restore(cache.keys(HASHES), PageViews(lambda _: page), snapshot).wait()
        faults = node.faults()
    caches.lengths[0] = 64
    return extend(caches, {0: CASE.prompt[64:]})[0][-1], faults


@pytest.mark.parametrize("with_index", [True, False])
def test_a_stored_prefix_resumes_to_the_golden_output(tmp_path, with_index):
    folder = shutil.copytree(STORE, tmp_path / "cache")
    if not with_index:
        (folder / "v1" / "index.sqlite").unlink()
    logits, faults = resume(folder, Numerics())
    assert bool(faults) != with_index
    logprob, token = logits.log_softmax(-1).max(-1)
    assert (token, float(logprob)) == (CASE.tokens[0], pytest.approx(CASE.logprobs[0], abs=2e-4))


def test_what_the_first_int8_mode_stored_resumes_in_that_mode_alone(tmp_path):
    folder = shutil.copytree(FIXTURES / "cache-int8-1", tmp_path / "cache")
    cold = Caches(open_model(TINY, torch.float32, numerics=Numerics("int8")))
    logits, faults = resume(folder, Numerics("int8"))
    assert not faults
    torch.testing.assert_close(logits, extend(cold, {0: CASE.prompt})[0][-1], atol=2e-4, rtol=0)
    for other in (Numerics(), Numerics("int4")):
        with Node(folder, *describe_checkpoint(TINY, folder, "float32", other.key_facts())) as node:
            assert node.find(HASHES).restorable == 0


def test_saving_the_same_values_writes_the_same_bytes(tmp_path):
    old, new = shutil.copytree(STORE, tmp_path / "old"), tmp_path / "new"
    model = describe_checkpoint(TINY, tmp_path, "float32")
    with Node(old, *model) as reader, Node(new, *model) as writer:
        for rank in (Rank(range(9), 0, 2), Rank(range(9), 1, 2)):
            restore, pages, snapshot = reader.start_restore(HASHES, rank)
            assert restore.wait()
            writer.on(rank).save(writer.cache.keys(HASHES), PageViews(pages.__getitem__), snapshot)
    stored, written = ({path.read_bytes() for path in at.rglob("*.k3c")} for at in (STORE, new))
    assert len(stored) == 3
    assert written == stored


def test_the_records_are_as_the_docs_describe():
    key = blake3(b"", derive_key_context="k3-cache 1 secret").digest()
    seen = set()
    for path in STORE.glob("v1/records/*/*.k3c"):
        data = path.read_bytes()
        magic, version, *region, depth, size = struct.unpack_from("<8s6HIQ", data)
        assert (magic, version, depth, size) == (b"K3CACHE\0", 1, 1, len(data) - 160)
        assert data[128:160] == blake3(data[:128] + data[160:], key=key).digest()
        seen.add(tuple(region))
    assert seen == {(1, 0, 3, 0, 1), (2, 0, 6, 0, 2), (2, 0, 6, 2, 4)}


def drafted(kind):
    """Returns a layout with fp8 pages, a bf16 state and a draft, and a prompt's hashes under it."""
    state = Array("state", "bfloat16", (2, 4, 4), split_axis=0)
    history = Array("history", "bfloat16", (3, 3, 2, 4), split_axis=2)
    draft = Draft(kind, 1, [Array("keys", "bfloat16", (64, 2, 2), split_axis=1)])
    layout = Layout(8, range(7), [Array("rows", "float8_e4m3fn", (64, 4))], [state, history], draft)
    extras = {0: following_tokens(range(70), 0, lookahead=2)}
    return layout, extend_page_hashes([], range(64), extras=extras)


@pytest.mark.parametrize("kind", Kind, ids=lambda kind: kind.name)
def test_a_stored_draft_restores(tmp_path, kind):
    """The fixture has what two ranks stored of each kind of draft, with the values of `world`."""
    layout, hashes = drafted(kind)
    with Node(shutil.copytree(FIXTURES / "cache-drafts-1", tmp_path / "a"), layout=layout) as node:
        assert node.resume(hashes) == node.resume(hashes, ranks_of(tp=2)) == 1
        assert node.faults() == set()
