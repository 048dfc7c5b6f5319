"""A model that plays recordings gives the bits of one that runs its Python at every step."""

import logging
import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from k3_kernels.kda.replay import Replay
from k3_kernels.kernel_set import load_kernels
from k3_plugin.cli.bench.overhead import DEEP_CONFIG
from k3_plugin.cli.probing.tiny_checkpoint import write_tiny_checkpoint
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Placement
from k3_plugin.model.stack import K3Model
from k3_plugin.model.step import Residual
from k3_plugin.model.taps import Taps
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.recorded_steps import MOST_TOKENS, RecordingModel
from k3_plugin.serving.standalone import Caches, StandaloneStep, extend
from tests import checkpoints, k31
from tests.checkpoints import TINY

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def log_everything(caplog):
    caplog.set_level(logging.INFO, __name__)


def load_pair(folder, numerics=None, layers=None, **changed_kernels):
    """Returns the caches of a plain model and of a recording one."""
    config = K3Config.from_dict(checkpoints.read_config(folder))
    kernels = replace(load_kernels("cpu", CPU), **changed_kernels)
    load = partial(load_model, folder, config, kernels, CPU, torch.bfloat16, numerics=numerics)
    builds = K3Model, partial(RecordingModel, logger=logging.getLogger(__name__))
    models = (load(layers and Placement(layers), build=build) for build in builds)
    return [Caches(model, MOST_TOKENS + 1, 64, numerics) for model in models]


def check_traffic(plain, recording, steps):
    """Sequences take turns in batches of one or two, with a prefill now and then."""
    rng = random.Random(0)
    for step in range(steps):
        count = 1 if step % 5 else 11
        tokens = {s: rng.choices(range(64), k=count) for s in rng.sample(range(4), step % 2 + 1)}
        expected, found = extend(plain, tokens), extend(recording, tokens)
        assert all(torch.equal(found[slot], expected[slot]) for slot in tokens)
    return recording.model.steps_played


def test_all_93_layers_are_played_without_python(tmp_path, caplog):
    plain, recording = load_pair(write_tiny_checkpoint(tmp_path / "deep", DEEP_CONFIG))
    for tokens in ({0: [7]}, {0: [9]}, {1: [3]}):
        assert all(map(torch.equal, *(extend(c, tokens).values() for c in (plain, recording))))
    assert recording.model.steps_played == 2
    assert [line.split(" calls")[1] for line in caplog.messages] == [" in C++ and 0 in Python."]


@pytest.mark.parametrize(
    "numerics", [Numerics(fp8_pages=True, bf16_state=True), Numerics(deterministic=True)]
)
def test_other_numerics(numerics):
    assert check_traffic(*load_pair(TINY, numerics), steps=15) == 10


def test_k31_as_its_context_outgrows_the_indexers_pick(tmp_path):
    assert check_traffic(*load_pair(k31.write(tmp_path, index_topk=13)), steps=15) == 10


def test_a_middle_stage_and_its_taps():
    pair = load_pair(TINY, layers=range(3, 7))
    model, kept = pair[0].model, []
    width, banked = model.config.hidden_size, model.sites.banked_before
    for _ in range(3):
        inputs = torch.randn(2, 1 + banked, width).bfloat16()
        for caches in pair:
            taps, residual = Taps([3, 5], mixed=True), Residual(inputs[:, 0].clone(), inputs[:, 1:])
            kept.append([*caches.model(residual, caches.advance({2: 1, 0: 1}), taps), *taps.states])
    for expected, found in zip(kept[::2], kept[1::2], strict=True):  # no play overwrote a result
        assert len(found) == 4
        assert all(map(torch.equal, expected, found))
    assert pair[1].model.steps_played == 2


def test_drafts_that_move_between_sequences():
    class Drafted(StandaloneStep):
        def replay(self, layer):
            return replay

    pair = load_pair(TINY)
    for counts, row, accepted in [({0: 4, 1: 1}, 0, 2), ({0: 1, 1: 4}, 1, 4), ({1: 2, 0: 3}, 1, 1)]:
        ids, results = torch.randint(64, (5,)), []
        for caches in pair:
            step = caches.advance(counts)
            replay = Replay(list(counts.values()), [row], step.sequences)
            results.append(caches.model(caches.model.embed(ids), Drafted(**vars(step))))
            replay.commit(torch.tensor([accepted]))
            slot, count = list(counts.items())[row]
            caches.lengths[slot] -= count - accepted
        assert torch.equal(*results)
    assert pair[1].model.steps_played == 2


def test_new_pools_get_a_new_recording():
    plain, recording = load_pair(TINY)
    for _ in range(2):
        check_traffic(Caches(plain.model, 4), Caches(recording.model, 4), steps=5)
    assert recording.model.steps_played == 4


def test_a_large_batch_is_not_recorded(caplog):
    extend(load_pair(TINY)[1], {slot: [5] for slot in range(MOST_TOKENS + 1)})
    assert not caplog.messages


def test_a_step_that_cannot_be_played_says_so_and_stays_right(caplog):
    def route(*arguments):
        ids, weights = load_kernels("cpu", CPU).route(*arguments)
        return torch.tensor(ids.tolist(), dtype=ids.dtype), weights

    assert check_traffic(*load_pair(TINY, route=route), steps=5) == 0
    assert caplog.messages == ["A decode step runs slowly, as it uses tolist."]
