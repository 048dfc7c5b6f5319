"""The paths that sizes choose, forced at small sizes, and the edges of tiles."""

import sys
from dataclasses import replace

import numpy
import pytest
import torch

from k3_kernels import triton_runtime
from k3_kernels.attn_res import Sites
from k3_kernels.kernel_set import KernelsUnavailableError
from k3_kernels.sequences import Prefills
from k3_kernels.triton_tiles import tiles_for
from tests.kernels import oracles
from tests.kernels.checks import assert_close, int32
from tests.kernels.test_attn_res import check_stream
from tests.kernels.test_experts import check_experts
from tests.kernels.test_kda import Layer
from tests.kernels.test_mla import SMALL, check_step

triton = pytest.importorskip("triton")

from k3_kernels.attn_res import triton as attn_res  # noqa: E402
from k3_kernels.experts import triton_loading  # noqa: E402
from k3_kernels.experts.triton_sort import sort_choices  # noqa: E402
from k3_kernels.mla import triton as mla  # noqa: E402
from k3_kernels.mla import triton_expanded  # noqa: E402

pytestmark = [pytest.mark.triton, pytest.mark.parametrize("kernel_name", ["triton"])]

BLOCKS = [site % 5 == 4 for site in range(11)]


def pretend(monkeypatch, **changes):
    """Changes what the kernels know of the GPU, whether it is real or the interpreter."""
    changed = replace(triton_runtime.current_gpu(), **changes)
    monkeypatch.setattr(triton_runtime, "INTERPRETER", changed)
    monkeypatch.setattr(triton_runtime, "_query", lambda _: changed)


@pytest.fixture
def launches(monkeypatch):
    """The name of each kernel that runs."""
    names, bind = [], triton.KernelInterface.__getitem__

    def record(kernel, grid):
        names.append(kernel.__name__)
        return bind(kernel, grid)

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", record)
    return names


@pytest.mark.parametrize("tokens", [2, 9])  # either side of the interpreter's processor count
def test_a_small_batch_takes_one_launch_a_site(kernels, device, dtype, launches, tokens):
    check_stream(kernels.residual_stream, device, dtype, [False, True, False], tokens, 72, 4)
    assert launches == ["_mix_in_one_pass"] * 3


@pytest.mark.parametrize(("banked", "width"), [(2, 203), (8, 2100)])
@pytest.mark.exhaustive_on_triton(width=2100, dtype=torch.bfloat16)
def test_two_phases(kernels, device, dtype, monkeypatch, launches, banked, width):
    monkeypatch.setattr(attn_res, "TWO_PHASE_FROM_BYTES", 0)
    stream = check_stream(kernels.residual_stream, device, dtype, BLOCKS, 2, width, banked)
    groups = [range(5, 10)] if banked == 2 else [range(5), range(5, 10)]
    assert set(stream.groups.values()) == set(groups)
    assert launches.count("_score_entries") == len(groups)
    assert launches.count("_mix_from_blend") == 5 * len(groups)


def test_two_phases_with_scores_past_the_range_of_exp(kernels, device, monkeypatch):
    monkeypatch.setattr(attn_res, "TWO_PHASE_FROM_BYTES", 0)
    stream = check_stream(kernels.residual_stream, device, torch.bfloat16, BLOCKS, 2, 40, 3, 300)
    assert stream.groups


def test_groups_shrink_to_the_scratch_budget(kernels, device, monkeypatch):
    monkeypatch.setattr(attn_res, "TWO_PHASE_FROM_BYTES", 0)
    monkeypatch.setattr(attn_res, "SCRATCH_BYTES", 2600)
    stream = check_stream(kernels.residual_stream, device, torch.float32, BLOCKS, 2, 128, 3)
    assert sorted({group.start for group in stream.groups.values()}) == [0, 2, 5, 7]
    assert stream.blends.nbytes + stream.scores.nbytes <= 2600


@pytest.mark.parametrize(("tokens", "largest"), [(64, 0), (1024, 12), (8192, 6), (65536, 0)])
def test_the_schedule_at_k3_sizes(kernels, tokens, largest):
    weights = torch.empty(187, 7168, device="meta")
    sites = Sites(weights, weights, tuple(site % 24 == 0 for site in range(187)), 1e-5)
    bank = torch.empty(tokens, 8, 7168, device="meta", dtype=torch.bfloat16)
    stream = kernels.residual_stream(sites, bank[:, 0], bank)
    assert max(map(len, stream.groups.values()), default=0) == largest
    if largest:
        assert stream.blends.nbytes + stream.scores.nbytes <= attn_res.SCRATCH_BYTES


def test_kda_decode_is_one_launch_with_snapshots(kernels, device, launches):
    layer = Layer(kernels, device, torch.float32, heads=1)
    prompt = layer.tokens(2)
    layer.step([(prompt, 0, 1, 1)])
    layer.step([(prompt, 1, 2, 1)], [(1, 4)])
    assert launches == ["_decode"] * 2
    layer.assert_slot(4, oracles.kda(prompt, layer.weights)[1][1])


def test_m9_snapshots_around_the_edge_of_a_chunk(kernels, device, dtype):
    layer = Layer(kernels, device, dtype, heads=1)
    cuts, prompts = [31, 32, 33, 34], [layer.tokens(length) for length in (64, 65, 33, 67)]
    parts = [(x, 0, len(x.q), slot) for slot, x in enumerate(prompts)]
    outputs = layer.step(parts, [(cut, 4 + slot) for slot, cut in enumerate(cuts)])
    for slot, (out, x, cut) in enumerate(zip(outputs, prompts, cuts, strict=True)):
        expected, after = oracles.kda(x, layer.weights)
        assert_close(out, expected, dtype)
        layer.assert_slot(slot, after[-1])
        layer.assert_slot(4 + slot, after[cut - 1])


def test_m5_total_forgetting_beside_none(kernels, device, dtype):
    """Differences of a running sum of g would lose the small decays that follow a huge one."""
    layer = Layer(kernels, device, dtype, heads=1, bound=None)
    x = layer.tokens(40)
    x.decay[[3, 20, 33]] = 600.0
    layer.weights = replace(layer.weights, a_log=layer.weights.a_log * 0 + 5)
    x = x._replace(decay=x.decay - 6)
    (out,) = layer.step([(x, 0, 40, 0)])
    expected, after = oracles.kda(x, layer.weights)
    assert_close(out, expected, dtype)
    layer.assert_slot(0, after[-1])


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_kda_prefill_has_range_for_small_and_large_values(kernels, device, scale):
    layer = Layer(kernels, device, torch.bfloat16, heads=1)
    x = layer.tokens(40)
    x = x._replace(v=x.v * scale)
    (out,) = layer.step([(x, 0, 40, 0)])
    assert_close(out, oracles.kda(x, layer.weights)[0], torch.bfloat16)


def test_mla_carries_its_softmax_across_windows(kernels, device, dtype, monkeypatch, launches):
    monkeypatch.setattr(triton_expanded, "WINDOW_BYTES", 1)
    past = 250 if dtype == torch.bfloat16 else 58  # the new tokens straddle a window's edge
    check_step(kernels, device, dtype, SMALL | {"heads": 1}, [0, 1, 20, 9], [0, 3, past, 0], 7)
    assert launches.count("attend_window") > 3


@pytest.mark.parametrize("known", [True, False], ids=["bounded", "by the longest sequence"])
def test_mla_with_decodes_on_both_sides(kernels, device, monkeypatch, launches, known):
    if not known:
        monkeypatch.setattr(Prefills, "of", lambda new, lengths: None)
    new, past = [0, 1, 9, 0, 1], [0, 40, 3, 0, 35]
    check_step(kernels, device, torch.float32, SMALL | {"heads": 1}, new, past, 7)
    assert launches.count("_attend_split") == 1 + known


def test_mla_folds_a_few_new_tokens(kernels, device, launches):
    check_step(kernels, device, torch.float32, SMALL, [mla.FOLDED_UP_TO, 2], [3, 0], 5)
    assert "_attend_split" in launches
    assert "attend_window" not in launches


def test_mla_folds_many_drafts_a_slice_at_a_time(kernels, device, monkeypatch, launches):
    monkeypatch.setattr(mla, "_MOST_FOLDED_TOKENS", 4)
    new, past = [3, 0, 5, 1], [40, 0, 3, 9]  # the first slice ends inside a sequence
    check_step(kernels, device, torch.float32, SMALL | {"heads": 1}, new, past, 7)
    assert launches.count("_attend_split") >= 3
    assert "attend_window" not in launches


def test_mla_merges_more_splits_than_one_block(kernels, device, monkeypatch):
    pretend(monkeypatch, processors=132)
    check_step(kernels, device, torch.bfloat16, SMALL, [1], [33 * 256], 640)


def test_the_tiles_of_a_small_gpu(kernels, device, monkeypatch):
    pretend(monkeypatch, row=tiles_for("default"))
    check_step(kernels, device, torch.bfloat16, SMALL | {"heads": 1}, [1, 70], [300, 40], 7)


def test_a_tile_is_found_among_hundreds_of_sequences(kernels, device):
    new = [0] * 300
    new[255], new[257], new[299] = 1, 1, 1
    check_step(kernels, device, torch.float32, SMALL | {"heads": 1}, new, [2 * n for n in new], 4)


def test_choices_are_sorted_across_blocks_of_the_scan(device):
    ids = torch.randint(-1, 11, (700, 3), dtype=torch.int32).masked_fill_(
        torch.rand(700, 3) < 0.1, 9
    )
    ids[ids == 4] = 10
    tiles = sort_choices(ids.to(device), experts=10, tile_size=16)
    used = int(tiles.used)
    choices, experts = tiles.choices[:used].cpu(), tiles.experts[:used].cpu()
    for expert in range(10):
        expected = (ids.flatten() == expert).nonzero().flatten().tolist()
        assert choices[experts == expert].flatten().tolist() == expected + [-1] * (
            -len(expected) % 16
        )
    assert torch.isin(experts, int32(range(10), "cpu")).all()


def test_experts_keep_their_order_across_batches_of_loading(kernels, device, monkeypatch):
    monkeypatch.setattr(triton_loading, "BATCH_BYTES", 2 * 192 * 64)  # two experts' gate and up
    check_experts(kernels, device, torch.bfloat16, "mxfp4", width=192, inner=64, tokens=3)


def test_each_refusal_names_a_remedy(kernel_name, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(triton, "__version__", "3.6.0")
    monkeypatch.setattr(numpy, "__version__", "2.3.5")
    assert "interpreted" in triton_runtime.describe(torch.device("cpu"))

    monkeypatch.setattr(numpy, "__version__", "2.4.0")
    with pytest.raises(KernelsUnavailableError, match=r"numpy<2\.4"):
        triton_runtime.describe(torch.device("cpu"))

    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(KernelsUnavailableError, match="TRITON_INTERPRET=1"):
        triton_runtime.describe(torch.device("cpu"))

    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    with pytest.raises(KernelsUnavailableError, match=r"set_device\(1\)"):
        triton_runtime.describe(torch.device("cuda", 1))

    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    with pytest.raises(KernelsUnavailableError, match=r"Tesla T4.*Ampere or later"):
        triton_runtime.describe(torch.device("cuda"))

    monkeypatch.setattr(triton, "__version__", "3.5.1")
    with pytest.raises(KernelsUnavailableError, match="too old"):
        triton_runtime.describe(torch.device("cuda"))

    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(KernelsUnavailableError, match="Install a GPU build"):
        triton_runtime.describe(torch.device("cuda"))
