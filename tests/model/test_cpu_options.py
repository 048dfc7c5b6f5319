"""Whole models in the deterministic mode, and with rounded projections."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from k3_kernels.cpu_options import deterministic
from k3_kernels.cpu_runtime import supported_isas
from k3_kernels.kernel_set import load_kernels
from k3_kernels.linear import int4, int8
from k3_plugin import K3Error
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.layout import tensor_slices
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.checkpoint.rounded import Rounder
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, Placement
from k3_plugin.model.source import Source
from k3_plugin.model.stack import K3Model
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, extend
from tests import checkpoints
from tests.checkpoints import ODD, TINY, WIDE, golden

pytestmark = pytest.mark.cpu_kernels

CPU = torch.device("cpu")


def source_of(folder, kernels, dtype=torch.float32, projections="exact"):
    config = K3Config.from_dict(read_json(folder / "config.json"))
    checkpoint, parts = Checkpoint(folder, config), tensor_slices(config)
    placement = Placement(range(config.num_layers))

    def read(name):
        return checkpoint.read(name, parts[name])

    rounder = (
        None if projections == "exact" else Rounder(projections, kernels, checkpoint.read, parts)
    )
    kernels = Numerics(projections).kernels(kernels)
    return Source(config, placement, Collectives(), kernels, CPU, dtype, read, rounded=rounder)


def logits_of(source, tokens):
    return extend(Caches(K3Model(source), 1, len(tokens)), {0: tokens})[0]


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("projections", ["exact", "int8", "int4"])
@pytest.mark.parametrize(
    "fixture",
    [*(pytest.param(f, marks=pytest.mark.exhaustive) for f in (TINY, WIDE)), None],
    ids=["tiny", "wide", "odd"],
)
def test_m10_alone_batched_rechunked_and_restored(
    fixture, dtype, projections, tmp_path, set_threads
):
    folder = fixture or checkpoints.write(tmp_path, checkpoints.read_config(**ODD))
    kernels = deterministic(load_kernels("cpu", CPU))
    caches = Caches(K3Model(source_of(folder, kernels, dtype, projections)), 4, 400)
    prompt, other = torch.randint(500, (2, 120)).tolist()
    set_threads(2)
    alone = extend(caches, {0: prompt})[0]
    assert alone.isfinite().all()

    set_threads(1)
    pieces = [
        extend(caches, {2: other[:mates], 1: prompt[start:end]})[1]
        for start, end, mates in [(0, 1, 1), (1, 34, 120), (34, 35, 7), (35, 48, 2), (48, 64, 30)]
    ]
    for pool in (*caches.history.values(), *caches.state.values(), *caches.pages.values()):
        pool[3] = pool[1]
    caches.lengths[3] = 64
    pieces.append(extend(caches, {3: prompt[64:115]})[3])
    pieces += [extend(caches, {3: [token]})[3] for token in prompt[115:]]
    assert torch.equal(torch.cat(pieces), alone)


@pytest.mark.skipif("avx512bf16" not in supported_isas(), reason="this CPU has no avx512bf16")
@pytest.mark.parametrize("projections", ["exact", "int8", "int4"])
def test_m10_both_avx512_sets_give_the_same_bits_under_the_same_key(projections, monkeypatch):
    prompt, logits = torch.randint(500, (70,)).tolist(), []
    for isa in ("avx512", "avx512bf16"):
        monkeypatch.setenv("K3_CPU_ISA", isa)
        kernels = deterministic(load_kernels("cpu", CPU))
        logits.append(logits_of(source_of(WIDE, kernels, torch.bfloat16, projections), prompt))
        assert Numerics(deterministic=True).key_facts("cpu", 1) == {"deterministic": ["avx512", 1]}
    assert torch.equal(*logits)


@pytest.mark.parametrize("fixture", [TINY, WIDE], ids=["tiny", "wide"])
def test_the_deterministic_mode_gives_the_golden_output(fixture):
    case = golden(fixture)[0]
    source = source_of(fixture, deterministic(load_kernels("cpu", CPU)))
    best = logits_of(source, case.prompt)[-1].log_softmax(0).max(0)
    assert best.indices == case.tokens[0]
    assert float(best.values) == pytest.approx(case.logprobs[0], abs=2e-4)


@pytest.mark.parametrize("kernel_name", ["reference", "cpu"])
def test_int8_rounds_the_projections_and_nothing_else(kernel_name, tmp_path):
    folder = checkpoints.write(tmp_path / "exact", config := checkpoints.read_config(**ODD))
    tensors = checkpoints.read_tensors(folder)
    for name, weight in tensors.items():
        if re.search(r"(?<!_res)(?<!kv_b)_proj(_with_mqa)?\.weight", name):
            tensors[name] = int8.decode(int8.quantize(weight)).contiguous()
    rounded = checkpoints.write(tmp_path / "rounded", config, tensors)

    run = partial(logits_of, tokens=torch.randint(500, (40,)).tolist())
    actual = run(source_of(folder, load_kernels(kernel_name, CPU), projections="int8"))
    reference = load_kernels("reference", CPU)
    torch.testing.assert_close(actual, run(source_of(rounded, reference)), atol=2e-4, rtol=0)
    assert (actual - run(source_of(folder, reference))).abs().max() > 1e-2


@pytest.mark.parametrize("kernel_name", ["reference", "cpu"])
def test_int4_rounds_the_projections_and_keeps_sensitive_ones_wider(kernel_name, tmp_path):
    folder = checkpoints.write(tmp_path / "exact", config := checkpoints.read_config(**ODD))
    tensors = checkpoints.read_tensors(folder)
    for name, weight in tensors.items():
        if re.search(r"(f_a|f_b|\.b)_proj|kv_a_proj|lm_head", name):
            tensors[name] = int8.decode(int8.quantize(weight)).contiguous()
        elif re.search(r"(?<!_res)(?<!kv_b)_proj\.weight", name):
            tensors[name] = int4.decode(int4.quantize(weight)).contiguous()
    rounded = checkpoints.write(tmp_path / "rounded", config, tensors)

    run = partial(logits_of, tokens=torch.randint(500, (40,)).tolist())
    kernels, reference = load_kernels(kernel_name, CPU), load_kernels("reference", CPU)
    actual = run(source_of(folder, kernels, projections="int4"))
    # What is left is the activations' rounding. It changes some tokens' experts, hence the median.
    left, whole = ((actual - run(source_of(f, reference))).norm(dim=1) for f in (rounded, folder))
    assert 0 < left.median() < whole.median() / 5


def test_int8_is_refused_where_it_cannot_run():
    source = source_of(TINY, load_kernels("reference", CPU), projections="int8")
    with pytest.raises(K3Error, match="Rounded projections run only on a CPU"):
        replace(source, device=torch.device("cuda"))


@pytest.mark.skipif(not Path("/proc/self/smaps").exists(), reason="reads /proc")
def test_int8_gives_back_the_pages_that_it_read(tmp_path):
    folder = checkpoints.write(tmp_path, checkpoints.read_config(intermediate_size=40_000))
    source = source_of(folder, load_kernels("cpu", CPU), projections="int8").under("layers.0.mlp")

    def resident_bytes():
        pattern = rf"{re.escape(str(folder))}/model.safetensors\n.*?Rss: +(\d+)"
        sizes = re.findall(pattern, Path("/proc/self/smaps").read_text(), re.S)
        return 1024 * sum(map(int, sizes))

    weight = source.matrix("up_proj")
    copy = weight.clone()
    before = resident_bytes()
    source.linear("up_proj")
    assert before - resident_bytes() >= weight.nbytes
    assert torch.equal(weight, copy)

    # A weight that no file backs must survive.
    kept = copy.clone()
    replace(source.rounded, read=lambda *_: kept)("layers.0.mlp.up_proj.weight")
    assert torch.equal(kept, copy)


@pytest.mark.skipif(
    not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages"
)
def test_huge_pages_are_asked_for_dense_weights_and_not_for_experts():
    source = source_of(WIDE, load_kernels("cpu", CPU))
    K3Model(source)
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?VmFlags:([^\n]*)", Path("/proc/self/smaps").read_text(), re.S | re.M
    )

    def is_advised(name):
        weight = source.read(name)
        weight = weight if torch.is_tensor(weight) else weight.values
        middle = weight.data_ptr() + weight.nbytes // 2
        (flags,) = (f for start, end, f in mappings if int(start, 16) <= middle < int(end, 16))
        return "hg" in flags.split()

    assert is_advised("lm_head.weight")
    assert is_advised("layers.0.mlp.up_proj.weight")
    assert not is_advised("embed_tokens.weight")
    assert not is_advised("layers.1.block_sparse_moe.experts.3.w1.weight")
