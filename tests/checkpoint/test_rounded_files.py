"""The files that keep rounded weights: made once, shared, resumed, checked and versioned."""

import logging
import multiprocessing
import os
import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

from k3_kernels.kernel_set import load_kernels
from k3_kernels.linear.rounded import decode
from k3_kernels.pages import mapped_file
from k3_plugin import K3Error
from k3_plugin.checkpoint.fingerprint import file_stamps, fingerprint
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.checkpoint.rounded import Rounder, Shelf, file, rounded_bytes
from k3_plugin.checkpoint.rounded.folder import RoundedFiles
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import GroupRank, Placement
from k3_plugin.serving.rounding import find_shelf, rounded_weights
from k3_plugin.serving.settings import Settings
from tests import checkpoints
from tests.cache.disks import read_only, small_disk
from tests.checkpoints import FIXTURES, PREFIX, TINY, WIDE

pytestmark = pytest.mark.cpu_kernels

LOGGER = logging.getLogger(__name__)
EVERY_LAYER = [*(f"layer{n}" for n in range(9)), "head"]


def rounder(model=TINY, projections="int4", placement=None):
    checkpoint = Checkpoint(model, K3Config.from_dict(read_json(model / "config.json")))
    kernels = load_kernels("cpu", torch.device("cpu"))
    return Rounder(projections, kernels, checkpoint.read, checkpoint.slices(placement))


def load(folder, model=TINY, *options):
    """Maps a rank's weights, and checks them against those that it would round by itself."""
    private = rounder(model, *options)
    mapped = RoundedFiles(private, Shelf(folder, LOGGER), file_stamps(model)).open()
    weights = {name: mapped(name) for name in private.slices if private.width(name)}
    for name, weight in weights.items():
        whole = Rounder(**vars(private) | {"read": lambda name, _: private.whole(name)})(name)
        part = private.slices[name]
        assert decode(weight).equal(decode(whole).narrow(part.dim, part.span[0], len(part.span)))
        assert mapped_file(weight.values).is_relative_to(folder)
    return weights


def file_bytes(config, projections):
    return sum(rounded_bytes(projections, *named) for named in tensor_slices(config).items())


def files(folder):
    return {path.name.split("-")[1]: path for path in folder.glob("v1/*.safetensors")}


@pytest.fixture
def written(monkeypatch):
    """Lists the layers that are rounded from now on."""
    layers, write = [], file.write

    def listing(path, key, originals, kernels):
        name = next(iter(originals))
        layers.append("head" if "lm_head" in name else f"layer{name.split('.')[1]}")
        write(path, key, originals, kernels)

    monkeypatch.setattr(file, "write", listing)
    return layers


@pytest.mark.exhaustive_with(projections="int8")
@pytest.mark.parametrize("projections", ["int8", "int4"])
def test_weights_are_rounded_once(tmp_path, written, monkeypatch, capsys, projections):
    model = shutil.copytree(TINY, tmp_path / "model")
    stamps, weights = file_stamps(model), load(tmp_path / "kept", model, projections)
    assert sorted(written) == sorted(EVERY_LAYER[: 9 + (projections == "int4")])
    assert f"Rounding {projections} weights in {tmp_path / 'kept'}: 100%" in capsys.readouterr().err
    assert (file_stamps(model), len(list(model.iterdir()))) == (stamps, len(list(TINY.iterdir())))
    config = K3Config.from_dict(checkpoints.read_config())
    assert sum(a.nbytes for w in weights.values() for a in w[:-1]) == file_bytes(
        config, projections
    )

    written.clear()
    load(tmp_path / "kept", checkpoints.write(tmp_path / "resharded", shards=3), projections)
    capsys.readouterr()
    monkeypatch.setattr(file, "key_of", None)  # a later start does not read the checkpoint
    load(tmp_path / "kept", model, projections)
    assert written == []
    assert "Rounding" not in capsys.readouterr().err


def test_a_change_that_the_fingerprint_misses_is_rounded_anew(tmp_path, written):
    config = checkpoints.read_config(intermediate_size=8224)
    tensors = checkpoints.random_tensors(config)
    model = checkpoints.write(tmp_path / "model", config, tensors)
    before, held = fingerprint(model), load(tmp_path, model)["layers.0.mlp.up_proj.weight"]
    as_loaded = decode(held)
    tensors[f"{PREFIX}layers.0.mlp.up_proj.weight"][0, 0] = 9
    assert fingerprint(checkpoints.write(model, config, tensors)) == before
    written.clear()
    load(tmp_path, model)
    assert written == ["layer0"]
    assert decode(held).equal(as_loaded)  # as a running server holds it


def test_ranks_and_stages_share_the_files_and_the_work(tmp_path, written):
    layers = checkpoints.read_config(WIDE)["text_config"]["num_hidden_layers"]
    layouts = [Placement(range(layers), GroupRank(rank, 2)) for rank in range(2)]
    layouts += [Placement(range(1)), Placement(range(1, layers))]
    with ThreadPoolExecutor(len(layouts)) as ranks:
        list(ranks.map(lambda placement: load(tmp_path, WIDE, "int4", placement), layouts))
    assert sorted(written) == sorted(files(tmp_path)) == sorted([*EVERY_LAYER[:layers], "head"])


def test_a_slice_that_splits_a_group_is_rounded_in_memory(tmp_path):
    private = rounder(TINY, "int8", Placement(range(1), GroupRank(1, 2)))
    name = "layers.0.mlp.down_proj.weight"
    assert private.slices[name].span == range(80, 160)
    weight = RoundedFiles(private, Shelf(tmp_path, LOGGER), file_stamps(TINY)).open()(name)
    assert decode(weight).equal(decode(private(name)))


def die_in_layer_3(folder):
    def release(weight, seen=[]):  # noqa: B006
        if "layer2" in files(folder) and any(folder.rglob("*.partial")):
            seen.append(weight)
        if len(seen) == 5:
            os.kill(os.getpid(), signal.SIGKILL)

    file.release = release
    load(folder)


@pytest.mark.exhaustive
def test_a_killed_run_resumes(tmp_path, written):
    child = multiprocessing.get_context("spawn").Process(target=die_in_layer_3, args=[tmp_path])
    child.start()
    child.join()
    assert child.exitcode == -signal.SIGKILL
    assert len(list(tmp_path.rglob("*.partial"))) == 1
    load(tmp_path)
    assert written == EVERY_LAYER[3:9]
    assert not list(tmp_path.rglob("*.partial"))


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1] + bytes([data[-1] ^ 1]),
        lambda data: data[:9000] + bytes([data[9000] ^ 64]) + data[9001:],
        lambda data: data[:-100],
        lambda data: data.replace(b"U16", b"F16", 1),
        lambda data: b"",
        lambda data: (FIXTURES / "tiny-k3/model.safetensors").read_bytes(),
    ],
    ids=["checksum", "value", "cut off", "header", "empty", "another file"],
)
def test_a_damaged_file_is_rounded_again(tmp_path, written, caplog, damage):
    options = TINY, "int4", Placement(range(1, 3))
    load(tmp_path, *options)
    path = files(tmp_path)["layer1"]
    sound = path.read_bytes()
    path.write_bytes(damage(sound))
    written.clear()
    load(tmp_path, *options)
    assert (written, path.read_bytes()) == (["layer1"], sound)
    assert str(path) in caplog.text
    assert "rounded again" in caplog.text


def test_a_rank_checks_every_row_that_it_uses(tmp_path, written):
    last = [Placement(range(8, 9), GroupRank(rank, 2), 2) for rank in range(2)]
    load(tmp_path, TINY, "int4", Placement(range(8, 9)))
    path = files(tmp_path)["head"]
    data = bytearray(path.read_bytes())
    data[4096 + 256 * 64] ^= 1  # the first value of row 256, of 512
    path.write_bytes(data)
    for placement, expected in zip(last, ([], ["head"]), strict=True):
        written.clear()
        private = rounder(TINY, "int4", placement)
        RoundedFiles(private, Shelf(tmp_path, LOGGER), file_stamps(TINY)).open()
        assert written == expected


@pytest.mark.parametrize("foreseen", [True, False])
def test_a_full_disk_is_named_and_loses_nothing(tmp_path, written, monkeypatch, foreseen):
    with small_disk(tmp_path, 2) as full:
        load(tmp_path, TINY, "int4", Placement(range(4)))
        written.clear()
        if not foreseen:  # as when something else fills it meanwhile
            monkeypatch.setattr(RoundedFiles, "_check_room", lambda _: None)
        message = (
            rf"in {tmp_path}: No space left.* need 0.2 MB more.* 0.0 MB is free.*K3_ROUNDED_DIR"
        )
        with full(), pytest.raises(K3Error, match=message):
            load(tmp_path)
        assert bool(written) != foreseen
        assert not list(tmp_path.rglob("*.partial"))
        written.clear()
        load(tmp_path)
        assert sorted(written) == sorted(EVERY_LAYER[4:])


def test_a_full_disk_that_holds_every_layer_serves_a_copied_checkpoint(tmp_path, written):
    copy = shutil.copytree(TINY, tmp_path / "copy")
    (folder := tmp_path / "disk").mkdir()
    with small_disk(folder, 2) as full:
        load(folder)
        written.clear()
        with full():
            load(folder, copy)
        assert not written


def test_another_checkpoint_is_rounded_as_it_is_hashed(tmp_path, written, monkeypatch):
    load(tmp_path)
    other = {name: tensor.flip(0) for name, tensor in checkpoints.read_tensors().items()}
    model, key_of = checkpoints.write(tmp_path / "other", tensors=other), file.key_of
    monkeypatch.setattr(file, "key_of", lambda weights: written.append("hash") or key_of(weights))
    written.clear()
    load(tmp_path, model)
    assert (set(written[::2]), sorted(written[1::2])) == ({"hash"}, sorted(EVERY_LAYER))


def test_a_repair_needs_room_for_its_own_layer_only(tmp_path, written, monkeypatch):
    tensors = checkpoints.read_tensors()
    load(tmp_path, model := checkpoints.write(tmp_path / "model", tensors=tensors))
    tensors[f"{PREFIX}layers.0.mlp.up_proj.weight"][0, 0] = 9
    checkpoints.write(model, tensors=tensors)
    room = SimpleNamespace(free=files(tmp_path)["layer0"].stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: room)
    written.clear()
    load(tmp_path, model)
    assert written == ["layer0"]


@pytest.mark.parametrize("projections", ["int8", "int4"])
def test_only_int8_starts_with_a_full_default_folder(tmp_path, monkeypatch, caplog, projections):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    private = rounder(TINY, projections)
    start = partial(
        rounded_weights, private, TINY, find_shelf(Settings(projections=projections), LOGGER)
    )
    if projections == "int8":
        assert start(False) is private
        assert re.search("No space left.*rounded into memory", caplog.text)
    else:
        with pytest.raises(K3Error, match="No space left"):
            start(False)


def test_a_shard_in_a_linked_folder_is_watched_too(tmp_path):
    (model := tmp_path / "model").mkdir()
    (shard := tmp_path / "drive" / "shards" / "a.safetensors").parent.mkdir(parents=True)
    (model / "second").symlink_to(tmp_path / "drive")
    shard.write_bytes(b"1")
    before = file_stamps(model)
    shard.write_bytes(b"22")
    assert file_stamps(model) != before


def test_a_damaged_file_in_a_read_only_folder_is_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "rounded-format-1", tmp_path / "kept")
    (path := files(folder)["layer1"]).write_bytes(path.read_bytes()[:-100])
    with read_only(folder), pytest.raises(K3Error, match=f"{path} is unreadable.* read-only"):
        load(folder, TINY, "int4", Placement(range(1, 2)))


def test_format_1_is_read_from_a_read_only_folder(tmp_path):
    folder = shutil.copytree(FIXTURES / "rounded-format-1", tmp_path / "kept")
    with read_only(folder):
        weights = load(folder, TINY, "int4", Placement(range(1, 2)))
        with pytest.raises(K3Error, match="read-only, and has no file for int4-layer2"):
            load(folder, TINY, "int4", Placement(range(1, 3)))
    with safe_open(files(folder)["layer1"], "pt") as stored:
        assert stored.metadata()["k3_rounded"] == "1"
        for name, field in [("q_proj", "grids"), ("b_proj", "values")]:
            name = f"layers.1.self_attn.{name}.weight"
            assert stored.get_tensor(f"{name}.{field}").equal(getattr(weights[name], field))


def test_where_the_files_go(tmp_path, monkeypatch, caplog):
    def folder(setting):
        monkeypatch.setenv("K3_ROUNDED_DIR", setting)
        shelf = find_shelf(Settings.from_environment(), LOGGER)
        return shelf and shelf.folder

    monkeypatch.setenv("K3_PROJECTIONS", "int8")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert folder("") == tmp_path / "k3-plugin/rounded"
    assert (folder("/Some/Where").parts, folder("OFF")) == (("/", "Some", "Where"), None)
    assert not caplog.text

    (blocked := tmp_path / "a file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    assert folder("") is None  # int8 has always started with no writable home
    assert "rounded into memory" in caplog.text
    with pytest.raises(K3Error, match=f"cannot be kept in {blocked}: Not a directory"):
        load(folder(str(blocked)))
