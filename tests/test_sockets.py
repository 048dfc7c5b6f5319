"""The default layout, binding and the placing of weights, on made-up machines."""

import logging
import os
import sys
from functools import partial

import numpy as np
import pytest
import torch

from k3_kernels.pages import mapped_file
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, GroupRank, Placement
from k3_plugin.serving import local_weights, sockets
from k3_plugin.serving.loading import load_rank
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.plan import HostFacts, StoredModel, make_plan
from k3_plugin.serving.standalone import Caches, extend
from k3_plugin.system import numa, numa_pages
from tests import checkpoints, topologies
from tests.topologies import GIB, FakeNode
from tests.topologies import sockets as machine

LOGGER = logging.getLogger(__name__)
TOY = checkpoints.read_config()
MLA_LAYERS = [*range(4, 93, 4), 93]
# The released model's sizes.
K3 = K3Config.from_dict(
    checkpoints.read_config(
        num_hidden_layers=93,
        hidden_size=7168,
        intermediate_size=33792,
        vocab_size=163840,
        num_attention_heads=96,
        num_key_value_heads=96,
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=128,
        qk_rope_head_dim=64,
        v_head_dim=128,
        num_experts=896,
        num_experts_per_token=16,
        num_shared_experts=2,
        moe_intermediate_size=3072,
        routed_expert_hidden_size=3584,
        linear_attn_config=TOY["text_config"]["linear_attn_config"]
        | {
            "num_heads": 96,
            "head_dim": 128,
            "full_attn_layers": MLA_LAYERS,
            "kda_layers": [layer for layer in range(1, 94) if layer not in MLA_LAYERS],
        },
    )
)


@pytest.fixture
def pretend(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(sockets, "_SHARED_MEMORY", tmp_path)
    monkeypatch.setattr(sys, "argv", ["vllm", "serve", "model"])
    return partial(topologies.pretend, monkeypatch, tmp_path)


@pytest.mark.parametrize(
    ("nodes", "expected", "reason"),
    [
        (machine(1, cores=2), (1, 1), ""),
        (machine(2, cores=2), (2, 2), "2 NUMA nodes"),
        (machine(2, 4, cores=2, gib=48), (8, 8), "8 NUMA nodes"),
        (machine(2, 3, cores=2, gib=128), (6, 1), "6 NUMA nodes"),  # 896 experts have no sixths
        (machine(2, 12, cores=1, gib=32), (8, 8), "24 NUMA nodes"),
        (machine(2, 5, cores=1, gib=64), (2, 2), "10 NUMA nodes"),  # nor have 96 heads tenths
        (machine(1, 5, cores=1), (1, 1), "cannot be split 5 ways"),
        (machine(2, cores=2, gib=48), (1, 1), "would not fit"),  # half of 111 GB
        ([FakeNode(0, 2, 512), FakeNode(1, 2, 32)], (1, 1), "would not fit"),
        ([FakeNode(0, 8, 256), FakeNode(1, 2, 256)], (1, 1), "evenly"),
        ([FakeNode(0, 2, 256), FakeNode(1, 2, 0), FakeNode(0, 0, 512)], (1, 1), ""),
    ],
)
def test_k3s_default_layout(pretend, nodes, expected, reason):
    pretend(nodes)
    layout = sockets.default_layout(K3, Numerics())
    assert layout[:2] == expected
    assert reason in layout.reason
    assert bool(reason) == bool(layout.reason)


def test_what_fits_follows_the_mode_the_context_and_the_cgroup(pretend, tmp_path):
    def ranks(projections, context=0):
        return sockets.default_layout(K3, Numerics(projections=projections), context).ranks

    pretend(machine(2, cores=2, gib=32))
    assert (ranks("exact"), ranks("int4")) == (1, 2)
    assert ranks("int4", context=2**20) == 1  # each rank would hold all 27 GiB of its pages
    (tmp_path / "memory.max").write_text(f"{36 * GIB}\n")
    assert ranks("int4") == 1


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ({"deterministic": True}, "deterministic mode's bits and cache keys"),
        ({"config": K3Config.from_dict(TOY)}, "too small"),
        ({"given": {"--a": None, "--b": 5}}, "--b is set"),
        ({"argv": ["-tp", "1"]}, "the tensor-parallel size is set"),
        ({"argv": ["--tp-size=1"]}, "the tensor-parallel size is set"),
        ({"argv": ["--tensor_parallel_size", "1"]}, "the tensor-parallel size is set"),
        ({"variables": {"OMP_NUM_THREADS": "64"}}, "OMP_NUM_THREADS is set"),
        ({"variables": {"OMP_PLACES": "cores"}}, "OMP_PLACES is set"),
        ({"policy": "interleave:0-1"}, "the memory policy 'interleave' is set"),
        ({"shared_bytes": 2**62}, "/dev/shm"),
    ],
)
def test_a_command_that_was_made_for_one_rank_keeps_one(pretend, monkeypatch, caplog, case, reason):
    pretend(machine(2, cores=2), policy=case.get("policy", "default"))
    sys.argv += case.get("argv", [])
    for name, value in case.get("variables", {}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(sockets, "_LEAST_SHARED_BYTES", case.get("shared_bytes", 0))
    config, deterministic = case.get("config", K3), case.get("deterministic", False)
    assert sockets.choose_layout(config, deterministic, 0, case.get("given", {}), LOGGER).ranks == 1
    assert "Running one rank across all NUMA nodes" in caplog.text
    assert reason in caplog.text


@pytest.mark.parametrize(
    ("rank", "ranks", "cpus", "threads"),
    [
        (0, 1, range(8), 8),
        (1, 2, range(4, 8), 4),
        (5, 8, range(4, 6), 1),
        (2, 3, range(8), 2),
    ],
)
def test_a_rank_is_bound_to_its_share_of_the_nodes(pretend, caplog, rank, ranks, cpus, threads):
    pretend(machine(2, 2, cores=2), hyperthreads=False)
    assert sockets.bind_rank(rank, ranks, LOGGER) == threads
    assert os.sched_getaffinity(0) == set(cpus)
    assert ("are not bound" in caplog.text) == (ranks == 3)


def test_the_users_own_binding_is_left_alone(pretend):
    pretend(machine(2, cores=4), hyperthreads=False, policy="bind:0")
    assert sockets.bind_rank(1, 2, LOGGER) == 4
    assert os.sched_getaffinity(0) == set(range(8))


def test_a_rank_that_the_host_has_bound_uses_its_whole_node(pretend):
    pretend(machine(2, cores=4), cpus=range(4))
    assert [sockets.threads_under_host(rank, 3, [0, 1, 1, 0]) for rank in range(3)] == [4, 2, 2]


class FarPages:
    """Stands in for Linux, on a machine where every page starts on node 0."""

    def __init__(self, stuck=False):
        self.nodes, self.stuck = {}, stuck

    def __call__(self, pages, targets=None):
        if targets is not None and not self.stuck:
            self.nodes.update(zip(pages.tolist(), targets.tolist(), strict=True))
        return np.array([self.nodes.get(page, 0) for page in pages.tolist()], np.intc)

    def holds(self, tensor):
        ends = (tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes - 1)
        return {self.nodes.get(end - end % os.sysconf("SC_PAGESIZE"), 0) for end in ends}


def load(tensor=GroupRank(), expert_groups=1, **facts):  # noqa: B008
    host = HostFacts("Host", "cpu", torch.float32, tensor_ranks=tensor.ranks, **facts)
    plan = make_plan(host, StoredModel(str(checkpoints.TINY), TOY))
    placement = Placement(range(9), tensor, expert_groups)
    return load_rank(plan, placement, torch.device("cpu"), Collectives(), LOGGER)[0]


def logits_of(model):
    hidden = model(torch.linspace(-1, 1, 192).view(3, 64), Caches(model).advance({0: 3}))
    return model.head.own_columns(hidden)


@pytest.fixture
def on_node_one(pretend, monkeypatch):
    pretend(machine(2, cores=1), cpus=[1])
    monkeypatch.setattr(local_weights, "LEAST_BYTES", 1)
    monkeypatch.setattr(numa_pages, "_move_pages", pages := FarPages())
    return pages


@pytest.fixture
def placed(monkeypatch):
    """Collects the tensors of each weight that a model is built from."""
    found, place = {}, local_weights.LocalWeights._place

    def note(self, name, *arguments):
        if isinstance(weight := place(self, name, *arguments), torch.Tensor):
            found.setdefault(name, weight)
        return weight

    monkeypatch.setattr(local_weights.LocalWeights, "_place", note)
    return found


@pytest.mark.parametrize("projections", ["exact", "int4"])
def test_own_pages_are_moved_and_shared_ones_copied(
    on_node_one, placed, monkeypatch, tmp_path, caplog, projections
):
    monkeypatch.setenv("K3_PROJECTIONS", projections)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = load(GroupRank(1, 2), expert_groups=2, ranks_here=2)
    assert "100% of 0.0 GiB of dense weights" in caplog.text
    assert "are on NUMA node 1" in caplog.text

    def fate(name):
        tensor = placed[f"layers.1.{name}.weight"]
        return "mapped" if mapped_file(tensor) else "copied", on_node_one.holds(tensor)

    last = model.config.moe.experts - 1
    assert fate("self_attn.q_proj") == ("mapped", {1})  # split by rows
    assert fate("self_attn.o_proj") == ("copied", {1})  # by columns
    assert fate("block_sparse_moe.gate") == ("copied", {1})  # not at all
    assert fate(f"block_sparse_moe.experts.{last}.w2") == ("mapped", {1})

    monkeypatch.setenv("OMP_PLACES", "cores")  # with which nothing is placed
    placed.clear()
    assert logits_of(load(GroupRank(1, 2), expert_groups=2)).equal(logits_of(model))
    assert not placed


def test_a_replica_makes_no_copy_of_a_head_that_it_rounds(on_node_one, monkeypatch):
    monkeypatch.setenv("K3_PROJECTIONS", "int4")
    head = load(ranks_here=2).head
    assert mapped_file(head.stored)
    assert not mapped_file(head.multiplier.values)


def test_replicas_copy_their_dense_weights_and_leave_the_experts(on_node_one, placed):
    model = load(ranks_here=2)
    assert not mapped_file(placed["layers.1.self_attn.q_proj.weight"])
    assert mapped_file(expert := placed["layers.1.block_sparse_moe.experts.0.w1.weight"])
    assert on_node_one.holds(expert) == {0}
    assert extend(Caches(model), {0: [1, 2]})[0].isfinite().all()


def test_an_expert_that_is_not_cached_is_not_read(on_node_one, placed, monkeypatch):
    monkeypatch.setattr(local_weights, "is_cached", lambda address: False)
    touched, touch = [], local_weights._touch
    monkeypatch.setattr(local_weights, "_touch", lambda x: touched.append(x.data_ptr()) or touch(x))
    load()
    assert placed["layers.1.self_attn.q_proj.weight"].data_ptr() in touched
    assert placed["layers.1.block_sparse_moe.experts.0.w1.weight"].data_ptr() not in touched


def test_pages_that_stay_far_are_reported(on_node_one, monkeypatch, caplog):
    on_node_one.stuck = True
    load()
    assert "Only 0% of" in caplog.text
    monkeypatch.setattr(numa_pages, "_move_pages", lambda *_: None)
    load()
    assert "SYS_NICE" in caplog.text


@pytest.mark.parametrize(
    ("nodes", "cpus"),
    [(machine(2, cores=1), [0, 1]), (machine(1, cores=1), [0]), (machine(2, 1, 1, 1e-4), [1])],
    ids=["not bound", "one node", "no room"],
)
def test_when_no_weight_is_placed(pretend, placed, nodes, cpus):
    pretend(nodes, cpus=cpus)
    load()
    assert not placed


@pytest.mark.skipif(not numa_pages.can_move_pages(), reason="this system forbids moving pages")
def test_linux_says_where_this_machines_pages_are():
    used, everywhere = torch.ones(2**20, dtype=torch.uint8), tuple(numa.nodes())
    span = range(used.data_ptr(), used.data_ptr() + used.nbytes)
    assert numa_pages.is_cached(span.start)
    assert numa_pages.move_home(span, everywhere[:1]) == 0
    absent = numa.Node(1023, 0, frozenset(), 1, GIB)
    assert numa_pages.move_home(span, (absent,)) == len(span)
