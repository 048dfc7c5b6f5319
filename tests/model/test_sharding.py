"""The model alone, split over real processes and into pipeline stages."""

import logging
import os
import re
from dataclasses import replace
from logging.handlers import BufferingHandler

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from k3_kernels.collectives import cpu as shared_memory
from k3_kernels.kernel_set import load_kernels
from k3_plugin import K3Error
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, GroupRank, Placement, check_degrees
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.plan import HostFacts, StoredModel, make_plan
from k3_plugin.serving.ranks import connect
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import checkpoints
from tests.checkpoints import ODD, TINY
from tests.ranks import join_gloo, run_ranks

GOLDEN = load_file(TINY / "golden.safetensors")
PROMPT = GOLDEN["input_ids"]
CPU = torch.device("cpu")


def load(folder, placement, collectives=None):
    config = K3Config.from_dict(read_json(folder / "config.json"))
    kernels = load_kernels("cpu", CPU)
    return load_model(folder, config, kernels, CPU, torch.float32, placement, collectives)


@pytest.mark.parametrize("cut", range(1, 9))
def test_m8_a_pipeline_cut_at_every_layer(cut):
    first, last = load(TINY, Placement(range(cut))), load(TINY, Placement(range(cut, 9)))
    passed = first(first.embed(PROMPT), Caches(first).advance({0: len(PROMPT)}))
    assert passed.bank.shape == (len(PROMPT), (cut + 3) // 4, 64)
    expected = GOLDEN["prefix_sum_after_layer"][cut - 1]
    torch.testing.assert_close(passed.running_sum, expected, atol=2e-4, rtol=0)

    logits = last.head(last(passed, Caches(last).advance({0: len(PROMPT)})))
    torch.testing.assert_close(logits, GOLDEN["logits"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("rank", range(2))
@pytest.mark.parametrize("id_", [-5, 999_999])
def test_an_id_that_no_rank_holds_is_never_embedded_as_zeros(rank, id_):
    alone = Collectives(lambda x: x, lambda x: x)
    model = load(TINY, Placement(range(1), GroupRank(rank, 2)), alone)
    with pytest.raises(IndexError):
        model.embed(torch.tensor([1, id_]))


def match_logits(rank, ranks, _, scratch, cases):
    gloo = join_gloo(rank, ranks, scratch)
    for collectives in (gloo, connected(gloo, ranks)):
        for folder, layers, expert_groups, expected in cases:
            placement = Placement(range(layers), GroupRank(rank, ranks), expert_groups)
            logits = extend(Caches(load(folder, placement, collectives)), {0: PROMPT.tolist()})[0]
            torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)


def connected(gloo, ranks, expected="through shared memory", **facts):
    host = HostFacts("Host", "cpu", torch.float32, tensor_ranks=ranks, **facts)
    logger, said = logging.Logger("ranks"), BufferingHandler(10)
    logger.addHandler(said)
    collectives = connect(make_plan(host, StoredModel("", {})), gloo, dist.group.WORLD, logger)
    assert bool(collectives.shared) == ("gloo" not in expected)
    if dist.get_rank() == 0:
        assert re.search(expected, said.buffer[0].getMessage())
    return collectives


def test_m7_four_ranks_with_nan_in_the_padding_of_a_log(tmp_path):
    tensors = checkpoints.read_tensors()
    for name in (name for name in tensors if name.endswith("A_log")):
        tensors[name][4:] = torch.nan
    folder = checkpoints.write(tmp_path / "model", tensors=tensors)
    cases = [(folder, 9, expert_groups, GOLDEN["logits"]) for expert_groups in (2, 4)]
    assert run_ranks(4, match_logits, tmp_path, cases) == [0] * 4


def test_three_ranks_and_a_vocabulary_that_does_not_divide(tmp_path):
    folder = checkpoints.write(tmp_path / "model", checkpoints.read_config(**ODD))
    whole = extend(Caches(open_model(folder, torch.float32, "reference")), {0: PROMPT.tolist()})[0]
    cases = [(folder, 5, expert_groups, whole) for expert_groups in (1, 3)]
    assert run_ranks(3, match_logits, tmp_path, cases) == [0] * 3


def keep_bits(rank, ranks, _, scratch, folder):
    gloo = join_gloo(rank, ranks, scratch)
    shared, config = connected(gloo, ranks), K3Config.from_dict(read_json(folder / "config.json"))
    placement = Placement(range(config.num_layers), GroupRank(rank, ranks))

    def run(collectives, dtype):
        kernels, numerics = load_kernels("cpu", CPU), Numerics(deterministic=True)
        model = load_model(folder, config, kernels, CPU, dtype, placement, collectives, numerics)
        assert model.placement.splits_common == (collectives is shared)
        caches = Caches(model)
        return torch.cat([extend(caches, {0: ids})[0] for ids in (PROMPT.tolist(), [3], [4, 5])])

    for dtype in (torch.float32, torch.bfloat16):
        assert run(shared, dtype).equal(run(gloo, dtype))


@pytest.mark.parametrize("ranks", [2, 3])
def test_m10_shared_memory_gives_the_deterministic_bits_of_gloo(tmp_path, ranks):
    """So the cache's keys need not say which of them ran, though only one splits every weight."""
    odd = checkpoints.write(tmp_path / "model", checkpoints.read_config(**ODD))
    assert run_ranks(ranks, keep_bits, tmp_path, odd if ranks == 3 else TINY) == [0] * ranks


def fall_back(rank, ranks, _, scratch):
    gloo = join_gloo(rank, ranks, scratch)
    connected(gloo, ranks, "over gloo, as they are on several machines", machines=2)
    if rank == 1:  # as when Ray, which takes no count of machines, has put it on another
        shared_memory._system = lambda: "another"
    collectives = connected(gloo, ranks, r"over gloo, which is slow.*different machines.*rank 1")
    assert collectives.all_reduce(torch.ones(1, 2)).eq(ranks).all()
    os.environ["K3_KERNELS"] = "reference"
    connected(gloo, ranks, "over gloo, as they run the reference kernels")


def test_ranks_that_share_no_memory_all_keep_to_gloo_and_say_why(tmp_path):
    assert run_ranks(3, fall_back, tmp_path) == [0] * 3


@pytest.mark.parametrize("ranks", [2, 6, 96])
def test_the_common_projections_are_cut_with_no_gap_and_no_idle_rank(ranks):
    whole = Placement(range(1), GroupRank(0, ranks), splits_common=True)
    for rows in (576, 1536, 3584, 7168):  # K3's
        places = (replace(whole, tensor=GroupRank(rank, ranks)) for rank in range(ranks))
        spans = [place.common(rows).of(rows) for place in places]
        if (ranks, rows) == (96, 3584):  # 95 parts of 38 rows leave the last rank nothing
            assert spans == [range(rows)] * ranks
        else:
            assert all(spans)
            assert [row for span in spans for row in span] == list(range(rows))


@pytest.mark.parametrize(
    ("degrees", "message"),
    [
        ({"tensor": 3}, r"size 3 does not divide the model's 4 heads\. Use one of \[1, 2, 4\]"),
        ({"tensor": 4}, r"multiples of 32\. Use a tensor-parallel size in \[1, 2\]"),
        ({"tensor": 4, "expert_groups": 4}, r"the model's 6 experts.*Use one of \[1, 2\]"),
        ({"tensor": 1, "stages": 10}, r"more than the model's 9 layers\. Use 1 to 9"),
    ],
)
def test_a_bad_degree_is_refused_with_the_good_ones(degrees, message):
    with pytest.raises(K3Error, match=message):
        check_degrees(K3Config.from_dict(checkpoints.read_config(num_experts=6)), **degrees)
