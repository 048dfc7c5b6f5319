"""The tiered cache's vLLM side, where it differs from SGLang's."""

import json
from types import SimpleNamespace

import pytest

from k3_plugin import K3Error
from k3_plugin.cache.api import CacheSettings, extend_page_hashes
from k3_plugin.cache.transfer.share import Share
from tests.cache.world import IDENTITY, LAYOUT, Node, prompt, ranks_of
from tests.checkpoints import TINY

pytestmark = pytest.mark.vllm


def test_each_image_enters_the_keys_at_its_own_page():
    scheduler = pytest.importorskip("k3_vllm.offload.scheduler")
    from vllm.multimodal.inputs import PlaceholderRange

    def extras(*images, settings=b""):
        features = [
            SimpleNamespace(identifier=name, mm_position=PlaceholderRange(at, 9))
            for name, at in images
        ]
        return scheduler.image_extras(features, settings)

    assert extras(("cat", 70), ("dog", 200)).keys() == {1, 3}
    variants = [
        extras(("cat", 70)),
        extras(("dog", 70)),
        extras(("cat", 71)),
        extras(("cat", 70), settings=b"x"),
    ]
    assert len({variant[1] for variant in variants}) == 4


def test_our_state_has_the_shape_of_vllms_own_k3():
    pytest.importorskip("vllm")
    from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator

    from k3_plugin.model.config import K3Config
    from k3_plugin.model.step import kda_slot_shapes

    config = K3Config.from_dict(json.loads((TINY / "config.json").read_text()))
    assert kda_slot_shapes(config, 2) == MambaStateShapeCalculator.kda_state_shape(2, 4, 16)


def greetings(machines, **layout):
    """One for each rank, as if the ranks were on these machines."""
    messages = pytest.importorskip("k3_vllm.offload.messages")
    return [
        messages.Greeting(IDENTITY, LAYOUT, machine, Share(LAYOUT, *rank).held)
        for machine, rank in zip(machines, ranks_of(**layout), strict=True)
    ]


def test_the_scheduler_looks_only_for_its_own_machines_part(tmp_path):
    parts_on = pytest.importorskip("k3_vllm.offload.scheduler").parts_on
    hashes, ranks = prompt(1, 2, 3), greetings("aaabbb", tp=6)
    with Node(tmp_path, local_ranks=3) as node:
        found = []
        for rank in ranks_of(tp=6)[:3]:
            node.save(hashes, [rank])
            found.append(
                node.cache.look_up(node.cache.keys(hashes), 0, parts_on("a", ranks)).wait()
            )
    assert [match.restorable for match in found] == [0, 0, 3]
    assert parts_on("a", ranks[:3]) is None
    with pytest.raises(K3Error, match=r"runs on c, which has no KDA .* Set K3_CACHE_REMOTE"):
        parts_on("c", ranks)


def test_machines_with_different_weights_are_refused(tmp_path, monkeypatch):
    scheduler = pytest.importorskip("k3_vllm.offload.scheduler")
    plan = SimpleNamespace(cache=CacheSettings(tmp_path))
    monkeypatch.setattr(scheduler, "read_plan", lambda _: plan)
    here, there = greetings(["here", "there"], tp=2)
    there.identity = IDENTITY._replace(weights="cd" * 32)
    greet = scheduler.SchedulerSide.set_xfer_handshake_metadata_pp_aware
    with pytest.raises(K3Error, match="on here and there have different weights"):
        greet(SimpleNamespace(_config=None), {(0, 0): here, (0, 1): there})


@pytest.mark.parametrize("alone", [True, False])
def test_another_connectors_transfer_waits_until_the_gpu_has_read_a_save(monkeypatch, alone):
    """No GPU is needed to see the order of the calls."""
    worker = pytest.importorskip("k3_vllm.offload.worker")
    from k3_vllm.offload.connector import K3Connector

    calls, side = [], K3Connector.__new__(K3Connector)
    event = SimpleNamespace(synchronize=lambda: calls.append("wait"))
    stream = SimpleNamespace(record_event=lambda: calls.append("mark") or event)
    monkeypatch.setattr(worker.torch.cuda, "current_stream", lambda: stream)
    monkeypatch.setattr(worker, "current_platform", SimpleNamespace(is_cuda_alike=lambda: True))
    monkeypatch.setattr(worker, "get_kv_transfer_group", lambda: side if alone else object())
    monkeypatch.setattr(worker.transfers, "save", lambda cache, blocks, job: calls.append(job))
    side.cache = side._blocks = side._saves_read = None
    for saves in (["save"], [], []):
        side.bind_connector_metadata(worker.Jobs(saves=saves))
        side.wait_for_save()
    assert calls == (["save"] if alone else ["save", "mark", "wait"])


def test_a_draft_that_looks_ahead_puts_the_next_token_in_a_pages_key():
    scheduler = pytest.importorskip("k3_vllm.offload.scheduler")

    def chain(lookahead, *next_tokens):
        ids = [*range(128), *next_tokens]
        request = SimpleNamespace(all_token_ids=ids, mm_features=[], cache_salt=None)
        side = SimpleNamespace(
            _lookahead=lookahead, _image_settings=b"", cache=SimpleNamespace(keys=list)
        )
        return scheduler.SchedulerSide._chain(side, scheduler._Tracked(request), 2)

    assert chain(0, 1) == chain(0, 2) == extend_page_hashes([], range(128))
    assert chain(1, 1, 5) == chain(1, 1, 6)
    assert [a == b for a, b in zip(chain(1, 1), chain(1, 2), strict=True)] == [True, False]
