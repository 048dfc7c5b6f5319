"""How a CPU machine's memory is shared among the weights, the caches and a prefill chunk."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from k3_plugin import K3Error
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import GroupRank, Placement
from k3_plugin.serving.memory import (
    Weights,
    activation_bytes,
    cache_budget,
    count_weights,
    prefill_chunk,
    sequence_bytes,
)
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.plan import HostFacts, StoredModel, make_plan
from k3_plugin.serving.standalone import Caches, open_model
from tests import checkpoints
from tests.reference_data import reference_file

GIB = 2**30


def released():
    return read_json(reference_file("kimi-k3/config.json"))


def test_the_cache_leaves_room_for_mapped_weights():
    assert cache_budget(24 * GIB, Weights(8 * GIB)) == 8 * GIB
    assert cache_budget(24 * GIB, Weights(2 * GIB, experts=1500 * GIB)) == 3 * GIB
    assert cache_budget(24 * GIB, Weights(8 * GIB), fraction=0.5) == 4 * GIB
    with pytest.raises(K3Error, match="leaves no cache"):
        cache_budget(24 * GIB, Weights(8 * GIB), fraction=0.25)


def test_dense_weights_come_before_all_but_the_least_cache():
    k3 = Weights(dense=104 * GIB, experts=1347 * GIB)
    budgets = [cache_budget(memory * GIB, k3, least=3 * GIB) for memory in (256, 116, 106, 64, 4)]
    assert budgets == [32 * GIB, 6 * GIB, 3 * GIB, 3 * GIB, 2 * GIB]


@given(*[st.integers(0, 2**41)] * 4)
def test_no_default_cache_takes_more_than_half_of_what_dense_weights_leave(
    available, dense, experts, least
):
    budget = cache_budget(available, Weights(dense, experts), least=least)
    assert min(least, available // 2) <= budget <= max(least, (available - dense) // 2)


def test_the_ram_tier_gives_way_to_dense_weights_only_where_they_share_its_memory(
    monkeypatch, tmp_path
):
    monkeypatch.setenv("K3_CACHE_DIR", str(tmp_path))
    cpu, model = HostFacts("Host", "cpu", torch.bfloat16), StoredModel("k3", released())
    on_cpu, on_gpu = (make_plan(h, model).cache for h in (cpu, replace(cpu, device_type="cuda")))
    assert [on_cpu.ram_budget(memory * GIB) for memory in (256, 64)] == [16 * GIB, 0]
    assert on_cpu.ram_budget(120 * 10**9) == pytest.approx((120e9 - 111.2e9) / 8, rel=0.01)
    assert on_gpu.ram_budget(64 * GIB) == 4 * GIB
    monkeypatch.setenv("K3_CACHE_RAM", "5GiB")
    assert make_plan(cpu, model).cache.ram_budget(64 * GIB) == 5 * GIB


def test_k3s_sizes_on_one_rank_of_many():
    config, numerics = K3Config.from_dict(released()), Numerics()
    whole, expert = Placement(range(93)), 17_547_264
    assert sequence_bytes(config, whole, numerics, torch.bfloat16) == (449_372_160, 27_648)
    rank = Placement(range(10, 20), GroupRank(5, 8), expert_groups=4)
    assert count_weights(config, rank, numerics).experts == 10 * 224 * expert // 2


@pytest.mark.parametrize(
    ("memory", "ranks", "tokens"),
    [(20, 1, 12288), (60, 1, 32768), (60, 4, 9216), (1400, 2, 32768), (2000, 1, 0)],
)
def test_a_chunk_is_large_only_while_experts_come_from_disk(memory, ranks, tokens):
    """A token takes 2 × (16 × 7,168 + 3 × 33,792) bytes, in K3's first layer."""
    config = K3Config.from_dict(released())
    assert prefill_chunk(config, Numerics(), torch.bfloat16, memory * GIB, ranks) == tokens


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("dense_size", [64, 2000])
def test_a_prefill_takes_no_more_memory_than_is_counted(tmp_path, dense_size):
    folder = checkpoints.write(tmp_path, checkpoints.read_config(intermediate_size=dense_size))
    model, tokens = open_model(folder, kernels="cpu"), 200
    step = Caches(model, max_length=tokens).advance({0: tokens})
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        model(model.embed(torch.arange(tokens)), step)
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    assert 0.5 < peak / (tokens * activation_bytes(model.config, model.dtype)) < 1
