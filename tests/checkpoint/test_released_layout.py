"""The real configs and tensor lists, with no weights."""

import gzip
import json
import math
from collections import defaultdict
from itertools import pairwise

import pytest

from k3_plugin import K3Error
from k3_plugin.checkpoint.layout import stored_tensors, tensor_slices
from k3_plugin.checkpoint.naming import match_names
from k3_plugin.checkpoint.shard import DTYPES
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import GroupRank, Placement, check_degrees
from k3_plugin.serving.memory import count_weights
from k3_plugin.serving.numerics import Numerics
from tests.reference_data import reference_file


def released_config(model="kimi-k3"):
    if model != "kimi-k3.1-pro":
        return K3Config.from_dict(json.loads(reference_file(f"{model}/config.json").read_text()))
    k3, changes = (
        json.loads(reference_file(name).read_text())
        for name in ("kimi-k3/config.json", f"{model}/config_delta.INFERRED.json")
    )
    text = k3["text_config"] | changes["text_config"]
    return K3Config.from_dict(k3 | changes | {"text_config": text})


def released_tensors(model):
    listing = json.loads(reference_file(f"{model}/tensors.json").read_text())
    return {
        pattern.format(layer=layer, expert=expert): spec
        for pattern, spec in listing["tensors"].items()
        for layer in listing["sets"].get(spec.get("layer"), [0])
        for expert in range(listing["num_experts"] if "{expert}" in pattern else 1)
    }


def test_every_name_in_the_index_is_mapped_or_is_vision():
    index = gzip.decompress(reference_file("kimi-k3/model.safetensors.index.json.gz").read_bytes())
    names = json.loads(index)["weight_map"].keys()
    config = released_config()
    mapped = set(match_names(config, stored_tensors(tensor_slices(config)), names).values())
    assert len(names) == 497_220
    assert len(mapped) == 497_052
    assert {name.split(".")[0] for name in names - mapped} == {"vision_tower", "mm_projector"}


@pytest.mark.parametrize("model", ["kimi-k3", "kimi-k3.1-pro", "kimi-linear-48b"])
def test_shapes_and_packing_are_the_released_ones(model):
    config, stored = released_config(model), released_tensors(model)
    wanted = stored_tensors(tensor_slices(config))
    for name, stored_name in match_names(config, wanted, stored).items():
        part, spec = wanted[name], stored[stored_name]
        assert DTYPES[spec["dtype"]] in part.dtypes
        if name.endswith("A_log"):
            assert math.prod(spec["shape"]) >= part.shape[0] == config.kda.heads
        else:
            assert list(part.shape) == spec["shape"]


def test_the_weight_estimate_is_close_to_the_released_size():
    weights = count_weights(released_config(), Placement(range(93)), Numerics())
    assert weights.total == pytest.approx(1_560_860_324_864, rel=1e-3)
    assert (weights.experts, weights.embedding) == (92 * 896 * 17_547_264, 163_840 * 7168 * 2)


def stages(layers, count):
    return [range(*edges) for edges in pairwise(layers * n // count for n in range(count + 1))]


@pytest.mark.parametrize(
    "count", [3, *(pytest.param(count, marks=pytest.mark.exhaustive) for count in (1, 2, 4))]
)
def test_pipeline_stages_hold_every_tensor_once(count):
    config = released_config()
    names = [
        name
        for layers in stages(93, count)
        for name in stored_tensors(tensor_slices(config, Placement(layers)))
    ]
    assert len(names) == len(set(names)) == 497_052


@pytest.mark.parametrize("ranks", [8, pytest.param(16, marks=pytest.mark.exhaustive), 32])
@pytest.mark.parametrize("expert_parallel", [False, True], ids=["tp", "ep"])
def test_the_ranks_of_a_stage_hold_every_tensor_once_replicas_aside(ranks, expert_parallel):
    """The two end stages hold every kind of tensor and layer; the others repeat them."""
    config, expert_groups = released_config(), ranks if expert_parallel else 1
    check_degrees(config, ranks, expert_groups, stages=4)
    replicated = ("norm", "_res_proj", "_a_proj", ".gate.", "routed_expert_")
    for layers in (range(2), range(92, 93)):
        spans = defaultdict(list)
        for rank in range(ranks):
            for name, part in tensor_slices(
                config, Placement(layers, GroupRank(rank, ranks), expert_groups)
            ).items():
                spans[name].append(part.span)

        whole = tensor_slices(config, Placement(layers))
        assert spans.keys() == whole.keys()
        for name, part in whole.items():
            if any(mark in name for mark in replicated):
                assert spans[name] == [part.span] * ranks
            else:
                edges = [0, *(span.stop for span in spans[name])]
                assert [span.start for span in spans[name]] == edges[:-1]
                assert edges[-1] == part.shape[part.dim]


def test_degrees_that_do_not_divide_are_refused():
    with pytest.raises(
        K3Error, match=r"96 heads\. Use one of \[1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 96\]"
    ):
        check_degrees(released_config(), 64)
    with pytest.raises(K3Error, match=r"896 experts.*Use one of \[1, 2, 4, 8, 16, 32\]"):
        check_degrees(released_config(), 24, 24)
