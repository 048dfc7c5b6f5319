from copy import copy
from dataclasses import replace
from functools import partial

import pytest
import torch

from k3_kernels.kda import KdaCache, KdaInputs, KdaWeights
from k3_kernels.kda.replay import Replay
from k3_kernels.sequences import Sequences
from tests.kernels import oracles
from tests.kernels.checks import assert_close, exact, fenced, int32

WIDE_VALUE = {"heads": 3, "key": 24, "value": 40}


class Layer:
    """Random weights over a pool of slots that start as NaN, as a host may leave them (M1)."""

    def __init__(self, kernels, device, dtype, heads=2, key=16, value=16, taps=4, bound=-5.0):
        self.kernels, self.device, self.dtype = kernels, device, dtype
        self.widths = [heads * key, heads * key, heads * value, heads * key, heads, heads * value]
        channels = sum(self.widths[:3])
        self.weights = KdaWeights(
            conv=(torch.randn(taps, channels) / 2).to(device),
            a_log=(torch.randn(heads) / 2).to(device),
            dt_bias=(torch.randn(heads * key) - 2).to(device),
            norm_weight=(1 + torch.randn(value) / 5).to(device),
            lower_bound=bound,
            eps=1e-5,
        )
        self.history = fenced(torch.full((9, taps - 1, channels), torch.nan), device, dtype)
        padded = torch.full((9, heads * value * key + 16), torch.nan, device=device)
        self.state = padded[:, :-16].view(9, heads, value, key)

    def tokens(self, count):
        return KdaInputs(*(torch.randn(count, width).to(self.dtype) for width in self.widths))

    def step(self, parts, snapshots=None, padding=0, drafted=()):
        """Each part is (inputs, start, end, slot). Returns each part's output."""
        new = [end - start for _, start, end, _ in parts]
        columns = zip(
            *([x[start:end] for x in inputs] for inputs, start, end, _ in parts), strict=True
        )
        filler = (torch.full((padding, width), torch.nan) for width in self.widths)
        batch = (torch.cat([*rows, pad]) for rows, pad in zip(columns, filler, strict=True))
        cache = KdaCache(self.history, self.state, int32([part[3] for part in parts], self.device))
        if snapshots:
            after, slots = (int32(values, self.device) for values in zip(*snapshots, strict=True))
            cache = replace(cache, snapshot_after=after, snapshot_slots=slots)
        sequences = Sequences.of(new, [part[1] for part in parts], self.device)
        inputs = KdaInputs(*(fenced(x, self.device, self.dtype) for x in batch))
        kda = self.kernels.kda
        if drafted:
            self.replay = Replay(new, drafted, sequences)
            kda = partial(self.replay.verify, kda)
        return kda(inputs, self.weights, cache, sequences)[: sum(new)].split(new)

    def assert_slot(self, slot, expected):
        history, state = expected
        assert torch.equal(exact(self.history[slot]), history)
        assert_close(self.state[slot], state, self.dtype)

    def untouched_slots(self):
        blank = self.state.flatten(1).isnan().all(1) & self.history.isnan().all(2).all(1)
        return blank.nonzero().flatten().tolist()


@pytest.mark.parametrize(
    "shape",
    [
        WIDE_VALUE,
        {"heads": 1, "key": 37, "value": 5, "taps": 3, "bound": None},
        {"heads": 1, "key": 128, "value": 128, "taps": 2, "bound": -11.0},
    ],
    ids=["wide value", "softplus", "deep bound"],
)
@pytest.mark.exhaustive_on_triton(shape=WIDE_VALUE, dtype=torch.bfloat16)
def test_a_ragged_batch_of_new_and_resumed_sequences(kernels, device, dtype, shape):
    layer = Layer(kernels, device, dtype, **shape)
    lengths, pasts, slots = [6, 1, 71, 2, 21, 9], [5, 0, 0, 0, 2, 8], [4, 0, 8, 2, 1, 6]
    prompts = [layer.tokens(length) for length in lengths]
    rows = list(zip(prompts, pasts, lengths, slots, strict=True))
    layer.step([(x, 0, past, slot) for x, past, _, slot in rows if past])

    for out, (x, past, _, slot) in zip(layer.step(rows), rows, strict=True):
        expected, after = oracles.kda(x, layer.weights)
        assert_close(out, expected[past:], dtype)
        layer.assert_slot(slot, after[-1])
    assert layer.untouched_slots() == [3, 5, 7]


def test_m2_a_one_token_prompt_inherits_nothing(kernels, device):
    layer = Layer(kernels, device, torch.float32)
    layer.step([(layer.tokens(20), 0, 20, 1)])
    prompt = layer.tokens(1)
    (out,) = layer.step([(prompt, 0, 1, 1)])
    assert_close(out, oracles.kda(prompt, layer.weights)[0], torch.float32)


def test_m3_nan_stays_in_its_sequence(kernels, device):
    layer = Layer(kernels, device, torch.float32)
    poisoned = KdaInputs(*(x * torch.nan for x in layer.tokens(7)))
    clean = layer.tokens(7)
    _, out, _ = layer.step([(poisoned, 0, 7, 0), (clean, 0, 7, 1), (poisoned, 0, 7, 2)])
    assert_close(out, oracles.kda(clean, layer.weights)[0], torch.float32)


def test_m4_prefill_hands_over_to_decode_at_every_offset(kernels, device):
    layer = Layer(kernels, device, torch.float32, heads=1, key=16, value=24)
    prompt = layer.tokens(20)
    expected, after = oracles.kda(prompt, layer.weights)
    for cut in range(1, 20):
        layer.step([(prompt, 0, cut, 3)])
        (out,) = layer.step([(prompt, cut, cut + 1, 3)])
        assert_close(out, expected[cut : cut + 1], torch.float32)
        layer.assert_slot(3, after[cut])


@pytest.mark.parametrize(
    ("bound", "decay"), [(-5.0, -30.0), (-5.0, 30.0), (None, 30.0)], ids=["0", "-5", "unbounded"]
)
@pytest.mark.exhaustive_on_triton(dtype=torch.float32)
def test_m5_repetitive_input_stays_accurate(kernels, device, dtype, bound, decay):
    layer = Layer(kernels, device, dtype, heads=1, key=32, value=32, bound=bound)
    x = layer.tokens(150)
    x = x._replace(k=x.k[:1] + x.k / 100, beta=x.beta + 8, decay=x.decay + decay)
    (out,) = layer.step([(x, 0, 150, 0)])
    expected, after = oracles.kda(x, layer.weights)
    assert_close(out, expected, dtype)
    layer.assert_slot(0, after[-1])


@pytest.mark.parametrize(
    ("past", "end", "count"),
    [(0, 130, 128), (5, 45, 19), (5, 9, 1), (0, 9, 2), (3, 8, 5), (6, 7, 1)],
)
@pytest.mark.exhaustive_on_triton(dtype=torch.bfloat16)
def test_m9_a_snapshot_is_the_state_at_its_boundary(kernels, device, dtype, past, end, count):
    layer = Layer(kernels, device, dtype)
    prompt, other = layer.tokens(end), layer.tokens(3)
    expected, after = oracles.kda(prompt, layer.weights)
    if past:
        layer.step([(prompt, 0, past, 1)])
    out, _ = layer.step([(prompt, past, end, 1), (other, 0, 3, 2)], [(count, 5), (0, 0)])
    assert_close(out, expected[past:], dtype)
    layer.assert_slot(1, after[-1])
    layer.assert_slot(5, after[past + count - 1])
    assert layer.untouched_slots() == [0, 3, 4, 6, 7, 8]


@pytest.mark.exhaustive_on_triton(dtype=torch.float32)
def test_a_bf16_state_is_rounded_only_where_it_is_stored(kernels, device, dtype):
    wide = Layer(kernels, device, dtype, **WIDE_VALUE)
    narrow = copy(wide)
    narrow.history, narrow.state = wide.history.clone(), wide.state.bfloat16()
    prompt = wide.tokens(41)
    steps = [((0, 37), [(20, 5)]), ((37, 38), [(1, 6)]), ((38, 41), None)]
    for cut, snapshots in steps:
        outputs = (layer.step([(prompt, *cut, 1)], snapshots)[0] for layer in (wide, narrow))
        assert torch.equal(*outputs)
        wide.state.copy_(wide.state.bfloat16())
        assert torch.equal(narrow.state[1].float(), wide.state[1])
    assert torch.equal(narrow.state[5:7].float(), wide.state[5:7])
    assert_close(narrow.state[1], oracles.kda(prompt, wide.weights)[1][-1][1], torch.bfloat16)
    assert narrow.untouched_slots() == [0, 2, 3, 4, 7, 8]


@pytest.mark.exhaustive_on_triton(dtype=torch.bfloat16)
def test_only_accepted_drafts_reach_a_slot_or_a_snapshot(kernels, device, dtype):
    layer = Layer(kernels, device, dtype, heads=1, key=16, value=24)
    # The fourth is a prompt among the drafts, and the last has no past.
    pasts, new, accepted = [4, 2, 6, 3, 5, 0], [1, 5, 5, 7, 3, 4], [1, 5, 1, 7, 2, 3]
    prompts = [layer.tokens(past + count) for past, count in zip(pasts, new, strict=True)]
    rows = [(x, pasts[b], pasts[b] + new[b], b) for b, x in enumerate(prompts)]
    layer.step([(x, 0, past, slot) for x, past, _, slot in rows if past])
    truth = [oracles.kda(x, layer.weights) for x in prompts]

    drafted = [0, 1, 2, 4, 5]
    for out, (expected, _), past in zip(
        layer.step(rows, drafted=drafted), truth, pasts, strict=True
    ):
        assert_close(out, expected[past:], dtype)
    for slot in drafted[:-1]:
        layer.assert_slot(slot, truth[slot][1][pasts[slot] - 1])
    assert layer.untouched_slots() == [5, 6, 7, 8]

    choices = [accepted[b] for b in drafted], [0, 3, 0, 2, 0], [0, 7, 0, 8, 0]
    layer.replay.commit(*(int32(values, device) for values in choices))
    for slot, (_, after) in enumerate(truth):
        layer.assert_slot(slot, after[pasts[slot] + accepted[slot] - 1])
    layer.assert_slot(7, truth[1][1][4])
    layer.assert_slot(8, truth[4][1][6])
    assert layer.untouched_slots() == [6]


def test_history_may_be_stored_transposed(kernels, device):
    layer = Layer(kernels, device, torch.float32)
    layer.history = layer.history.mT.contiguous().mT
    prompt = layer.tokens(9)
    outputs = [layer.step([(prompt, *cut, 1)])[0] for cut in [(0, 5), (5, 6), (6, 9)]]
    assert_close(torch.cat(outputs), oracles.kda(prompt, layer.weights)[0], torch.float32)


@pytest.mark.parametrize("count", [1, 6])
def test_padding_changes_no_slot(kernels, device, count):
    layer = Layer(kernels, device, torch.float32)
    x = layer.tokens(count)
    out, _, _ = layer.step([(x, 0, count, 2), (x, 0, count, -1), (x, 0, 0, 0)], padding=3)
    assert_close(out, oracles.kda(x, layer.weights)[0], torch.float32)
    assert layer.untouched_slots() == [0, 1, 3, 4, 5, 6, 7, 8]
