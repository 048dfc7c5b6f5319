"""The start-up plan follows from the environment, the checkpoint and the host's facts."""

import json
import logging
import shutil
from dataclasses import FrozenInstanceError, replace

import pytest
import torch

from k3_plugin import K3Error
from k3_plugin.cache.api import Array
from k3_plugin.checkpoint import index
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.model.parallel import Collectives, Placement
from k3_plugin.serving.cache_identity import describe_checkpoint, describe_host, open_cache
from k3_plugin.serving.loading import load_rank
from k3_plugin.serving.plan import HostFacts, StoredModel, make_plan
from tests import checkpoints, k31
from tests.quantized import WRITTEN

CPU = HostFacts("Host", "cpu", torch.float32)
GPU = replace(CPU, device_type="cuda")
K3 = StoredModel("nobody/never-downloaded", checkpoints.read_config())
LOGGER = logging.getLogger(__name__)


def test_a_plan_is_frozen_and_needs_no_weights(monkeypatch):
    monkeypatch.setenv("K3_PROJECTIONS", "int8")
    plan = make_plan(replace(CPU, deterministic=True, tensor_ranks=2, stages=3), K3)
    monkeypatch.setenv("K3_KERNELS", "reference")
    plan.check(LOGGER)
    assert plan.describe_kernels().endswith("deterministic, int8 projections")
    assert plan.key_facts["deterministic"][1:] == [2, 3, 1]
    with pytest.raises(FrozenInstanceError):
        plan.ours = False


def test_a_flag_names_the_cache_folder_before_the_variable(monkeypatch, tmp_path):
    assert make_plan(GPU, K3).cache is None
    monkeypatch.setenv("K3_CACHE_DIR", str(tmp_path))
    assert make_plan(GPU, K3).cache.folder == tmp_path
    named = replace(GPU, cache_options={"dir": str(tmp_path / "flag")})
    assert make_plan(named, K3).cache.folder == tmp_path / "flag"


def test_a_hosts_own_k31_is_not_cached_without_its_index_keys(monkeypatch, tmp_path):
    monkeypatch.setenv("K3_CACHE_DIR", str(tmp_path / "cache"))
    _, layout = describe_checkpoint(checkpoints.TINY, tmp_path, "bfloat16")
    sparse = k31.config(index_k_norm_type="rmsnorm")  # which only a host's own model runs
    plan = make_plan(GPU, replace(K3, name=str(checkpoints.TINY), raw_config=sparse))
    with pytest.raises(K3Error, match="its pages lack the index keys"):
        open_cache(plan, layout.page, layout.snapshot, LOGGER)
    keys = Array("index keys", "uint8", (64, 132))
    open_cache(plan, [*layout.page, keys], layout.snapshot, LOGGER).close()


@pytest.mark.parametrize("quantized", [False, True])
def test_c5_the_two_model_classes_share_keys_unless_one_quantises_activations(
    monkeypatch, tmp_path, quantized
):
    monkeypatch.setenv("K3_CACHE_DIR", str(tmp_path / "cache"))
    folder = shutil.copytree(WRITTEN / "k3-nvfp4", tmp_path / "model")
    raw = read_json(folder / "config.json")
    for group in raw["quantization_config"]["config_groups"].values():
        group["input_activations"] = group["weights"] if quantized else None
    (folder / "config.json").write_text(json.dumps(raw))
    described, layout = describe_checkpoint(folder, tmp_path, "float32")
    ours, theirs = (
        describe_host(make_plan(host, StoredModel(str(folder), raw)), layout.page, layout.snapshot)
        for host in (CPU, GPU)
    )
    assert ours[0] == described
    assert (theirs[0] == described) != quantized


def test_a_rank_parses_the_index_once(monkeypatch, tmp_path):
    folder = checkpoints.write(tmp_path, tensors=checkpoints.read_tensors(), shards=2)
    parsed, parse = [], index.read_json
    monkeypatch.setattr(index, "read_json", lambda path: parsed.append(path) or parse(path))
    plan = make_plan(CPU, replace(K3, name=str(folder)))
    whole = Placement(range(plan.model.config.num_layers))
    _, encode_image = load_rank(
        plan, whole, torch.device("cpu"), Collectives(), LOGGER, images=True
    )
    assert encode_image
    assert len(parsed) == 1
