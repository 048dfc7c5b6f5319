import os
import shutil

import pytest
import torch

from k3_plugin.checkpoint import fingerprint as module
from k3_plugin.checkpoint.fingerprint import fingerprint
from tests import checkpoints
from tests.checkpoints import PREFIX, TINY


def test_it_survives_a_copy_and_resharding(tmp_path):
    copy, sharded = (
        shutil.copytree(TINY, tmp_path / "copy"),
        checkpoints.write(tmp_path / "s", shards=4),
    )
    assert fingerprint(TINY) == fingerprint(copy) == fingerprint(sharded)


@pytest.mark.parametrize(
    "name",
    [
        f"{PREFIX}layers.8.block_sparse_moe.experts.5.w2.weight_packed",
        f"{PREFIX}norm.weight",
        "mm_projector.proj.0.weight",
    ],
)
def test_one_changed_value_in_a_small_tensor_changes_it(tmp_path, name):
    tensors = checkpoints.read_tensors()
    tensors[name].view(-1)[-1] += 1
    assert fingerprint(checkpoints.write(tmp_path, tensors=tensors)) != fingerprint(TINY)


@pytest.mark.parametrize("name", ["layers.0.q_proj.weight", "layers.0.moe.experts.3.w1.weight"])
def test_a_large_tensor_is_sampled_and_a_low_rank_update_shows(tmp_path, monkeypatch, name):
    weight, read, pread = torch.randn(2048, 2048), [], os.pread
    tuned = weight + torch.randn(2048, 1) @ torch.randn(1, 2048) / 300
    monkeypatch.setattr(os, "pread", lambda fd, size, at: read.append(size) or pread(fd, size, at))
    before, after = (
        fingerprint(checkpoints.write(tmp_path / str(n), tensors={name: w.bfloat16()}))
        for n, w in enumerate([weight, tuned])
    )
    assert before != after
    assert 0 < sum(read) <= 2 * 64 * 4096


def test_it_is_remembered_until_a_file_changes_even_if_its_time_is_put_back(tmp_path, monkeypatch):
    model, memo = checkpoints.write(tmp_path / "model"), tmp_path / "memo"
    first = fingerprint(model, memo)
    with monkeypatch.context() as patch:
        patch.setattr(module, "open_shards", None)
        assert fingerprint(model, memo) == first

    path = model / "model.safetensors"
    times = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(b"\1\2\3\4")
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert fingerprint(model, memo) != first
