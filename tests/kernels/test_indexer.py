"""The choice of tokens, and attention over it, against the formulas in fp64."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from k3_kernels.indexer import Slots
from k3_kernels.indexer import attend as attend_module
from k3_kernels.indexer.attend import attend_selected
from k3_kernels.mla import MlaCache
from k3_kernels.sequences import Sequences
from tests.kernels import oracles
from tests.kernels.checks import FP8, assert_close, exact, fenced, int32, random

LATENT, RANK, NOPE = 22, 16, 10


def scores_of(query, weights, keys):
    return (exact(weights)[:, None] * (exact(query) @ exact(keys).T).clamp(min=0)).sum(0)


def best_positions(scores, top_k):
    ranked = sorted(enumerate(scores.tolist()), key=lambda pair: pair[::-1])
    return sorted(position for position, _ in ranked[-top_k:])


class World:
    """Whole sequences, fed in steps to a shuffled cache that holds NaN wherever it is unwritten.

    With `whole_numbers` every score is exact in any order of summing, and many are equal.
    """

    def __init__(self, device, dtype, lengths, page_size=7, heads=3, size=12, whole_numbers=False):
        def draw(*shape):
            return (torch.randint(-1, 2, shape) if whole_numbers else torch.randn(shape)).to(dtype)

        self.device, self.size, self.page_size = device, size, page_size
        self.query = [draw(n, heads, size) for n in lengths]
        self.weights = [draw(n, heads) for n in lengths]
        self.rows = [
            torch.cat([torch.randn(n, LATENT).to(dtype), draw(n, size)], 1) for n in lengths
        ]
        width = max(lengths) // page_size + 2
        self.table = torch.randperm(len(lengths) * width).view(len(lengths), width).int()
        empty = torch.full((self.table.numel(), page_size + 1, LATENT + size), torch.nan)
        self.pages = fenced(empty, device, dtype)[:, :page_size]
        self.past = [0] * len(lengths)

    def places(self, row, end):
        positions = torch.arange(end)
        return self.table[row, positions // self.page_size], positions % self.page_size

    def skip_to(self, past):
        self.past = list(past)
        for row, end in enumerate(past):
            self.pages[self.places(row, end)] = self.rows[row][:end].to(self.device)

    def step(self, kernels, new, top_k, **captured):
        """The selection, and the positions that it names, by sequence and by the picker's place."""
        spans = [slice(p, p + n) for p, n in zip(self.past, new, strict=True)]

        def batch(parts):
            fresh = [part[span] for part, span in zip(parts, spans, strict=True)]
            padding = torch.full_like(parts[0][:1], torch.nan)
            return fenced(torch.cat([*fresh, padding]), self.device)

        table, sequences = self.table.clone(), Sequences.of(new, self.past, self.device)
        for row, span in enumerate(spans):
            table[row, -(-span.stop // self.page_size) :] = 2**30
        selection = kernels.select(
            *map(batch, (self.query, self.weights, self.rows)),
            MlaCache(self.pages, table.to(self.device)),
            replace(sequences, **captured),
            top_k,
        )
        assert selection.counts[-1] == 0
        self.past = [span.stop for span in spans]

        picks, slots = {}, Slots.of(self.pages)
        for row, tokens, past in sequences.spans():
            page, offset = self.places(row, self.past[row])
            addresses = page.long() * self.pages.stride(0) + offset * self.pages.stride(1)
            position_at = {address: n for n, address in enumerate(addresses.tolist())}
            for place, token in enumerate(range(tokens.start, tokens.stop), past):
                listed, count = selection.slots[token].tolist(), selection.counts[token]
                assert not any(listed[count:])
                picks[row, place] = [position_at[s * slots.rows.stride(0)] for s in listed[:count]]
        return selection, picks

    def scores(self, row, place):
        keys = self.rows[row][: place + 1, -self.size :]
        return scores_of(self.query[row][place], self.weights[row][place], keys)

    def assert_best(self, picks, top_k):
        assert picks == {at: best_positions(self.scores(*at), top_k) for at in picks}


@pytest.mark.parametrize(
    ("dtype", "page_size"), [(torch.float32, 7), (torch.bfloat16, 1), (torch.bfloat16, 128)]
)
@pytest.mark.exhaustive_on_triton(page_size=128)
def test_a_mixed_batch_picks_the_best_and_attends_to_them_alone(kernels, device, dtype, page_size):
    new, past, top_k = [1, 1, 0, 13, 5, 1], [0, 150, 0, 3, 131, 8], 9
    world = World(device, dtype, [n + p for n, p in zip(new, past, strict=True)], page_size)
    world.skip_to(past)
    selection, picks = world.step(kernels, new, top_k)
    assert len(picks) == sum(new)
    world.assert_best(picks, top_k)
    assert any(place not in positions for (_, place), positions in picks.items())

    query = random(sum(new) + 1, 2, NOPE + LATENT - RANK, device=device, dtype=dtype)
    gate = random(len(query), 2 * 8, device=device, dtype=dtype)
    kv_b = (torch.randn(2, NOPE + 8, RANK) / 4).to(device, torch.bfloat16)
    out = attend_selected(kernels.mla, query, kv_b, gate, world.pages[..., :LATENT], selection)
    expected = [
        oracles.mla(query[[t]], world.rows[row][positions, :LATENT], kv_b, gate[[t]], NOPE)
        for t, ((row, _), positions) in enumerate(picks.items())
    ]
    assert_close(out[:-1], torch.cat(expected), dtype)
    for row, rows in enumerate(world.rows):
        assert torch.equal(world.pages[world.places(row, len(rows))].cpu(), rows)
    assert world.pages.isfinite().any(-1).sum() == sum(world.past)


def test_fp8_pages_are_scored_and_attended_as_stored(kernels, device):
    world = World(device, torch.bfloat16, [70, 12], size=20)
    stored = [oracles.round_to_fp8(rows) for rows in world.rows]
    world.pages = world.pages.to(FP8)
    world.step(kernels, [64, 11], 9)
    selection, picks = world.step(kernels, [6, 1], 9)
    world.rows = stored
    world.assert_best(picks, 9)

    query = random(8, 2, NOPE + LATENT - RANK, device=device, dtype=torch.bfloat16)
    kv_b = (torch.randn(2, NOPE + 8, RANK) / 4).to(device, torch.bfloat16)
    out = attend_selected(kernels.mla, query, kv_b, None, world.pages[..., :LATENT], selection)
    expected = [
        oracles.mla(query[[t]], stored[row][positions, :LATENT], kv_b, None, NOPE)
        for t, ((row, _), positions) in enumerate(picks.items())
    ]
    assert_close(out[:-1], torch.cat(expected), torch.bfloat16)
    for row, rows in enumerate(stored):
        assert torch.equal(exact(world.pages[world.places(row, len(rows))]), rows)


def test_real_sizes_past_the_real_top_k(kernels, device):
    world = World(device, torch.bfloat16, [2051, 5000], 64, heads=32, size=128)
    world.skip_to([2046, 4999])
    world.assert_best(world.step(kernels, [5, 1], 2048)[1], 2048)


@pytest.mark.parametrize("chunks", [[30], [1] * 9 + [21], [7, 1, 9, 13]], ids=str)
def test_ties_go_to_the_later_position_however_a_prompt_is_cut(kernels, device, chunks):
    world = World(device, torch.bfloat16, [30], heads=2, size=3, whole_numbers=True)
    picks = {}
    for count in chunks:
        picks |= world.step(kernels, [count], 6)[1]
    world.assert_best(picks, 6)
    cuts = [world.scores(0, place).sort().values[-7:-5] for place in range(6, 30)]
    assert sum(below == above == 0 for below, above in cuts) >= 5
    assert sum(below == above != 0 for below, above in cuts) >= 2


def test_equal_keys_tie_exactly_wherever_they_lie(kernels, device, dtype):
    world = World(device, dtype, [700], 64, heads=32, size=128)
    world.rows[0][:, LATENT:] = world.rows[0][0, LATENT:].clone()
    world.skip_to([694])
    picks = world.step(kernels, [5], 300)[1] | world.step(kernels, [1], 300)[1]
    assert picks == {(0, place): list(range(place - 299, place + 1)) for place in range(694, 700)}


def test_m3_a_nan_key_is_picked_by_its_own_sequence_only(kernels, device):
    world = World(device, torch.float32, [20, 20, 20])
    world.rows[1][2, LATENT:] = torch.nan
    world.skip_to([17, 17, 19])
    picks = world.step(kernels, [3, 3, 1], 4)[1]
    assert all(2 in picks.pop((1, place)) for place in (17, 18, 19))
    world.assert_best(picks, 4)


@pytest.mark.parametrize("kernel_name", ["cpu", pytest.param("triton", marks=pytest.mark.triton)])
def test_a_step_too_large_for_the_scratch_goes_in_parts(kernels, kernel_name, device, monkeypatch):
    module = import_module(f"k3_kernels.indexer.{kernel_name}")
    monkeypatch.setattr(module, "_MOST_SCORES", 3 * 90)
    if kernel_name == "cpu":
        monkeypatch.setattr(module, "_TILE_PRODUCTS", 200)
    world = World(device, torch.bfloat16, [90, 11, 40])
    world.skip_to([83, 0, 39])
    selection, picks = world.step(kernels, [7, 11, 1], 5)
    world.assert_best(picks, 5)

    query = random(20, 1, NOPE + LATENT - RANK, device=device, dtype=torch.bfloat16)
    kv_b = (torch.randn(1, NOPE + 8, RANK) / 4).to(device)
    arguments = kernels.mla, query, kv_b, None, world.pages[..., :LATENT], selection
    whole = attend_selected(*arguments)
    monkeypatch.setattr(attend_module, "_MOST_TOKENS", 8)
    assert_close(attend_selected(*arguments)[:-1], whole[:-1], torch.bfloat16)


def test_long_decodes_on_both_sides_of_a_short_prefill(kernels, device):
    world = World(device, torch.bfloat16, [70, 1, 9, 90])
    world.skip_to([69, 0, 6, 89])
    world.assert_best(world.step(kernels, [1, 0, 3, 1], 8)[1], 8)


def test_a_decode_does_not_trust_the_length_that_a_graph_captured(kernels, device):
    world = World(device, torch.bfloat16, [600, 1, 3])
    world.skip_to([599, 0, 2])
    world.assert_best(world.step(kernels, [1, 0, 1], 8, max_length=1)[1], 8)


def test_a_padding_sequence_of_length_0_changes_nothing(kernels, device):
    world = World(device, torch.float32, [2])
    sequences = replace(Sequences.of([1], [0], device), lengths=int32([0], device))
    inputs = (part[0][:1].to(device) for part in (world.query, world.weights, world.rows))
    cache = MlaCache(world.pages, torch.full_like(world.table, 2**30).to(device))
    assert kernels.select(*inputs, cache, sequences, 4).counts.tolist() == [0]
    assert world.pages.isnan().all()


def test_m6_a_page_whose_offset_is_past_2_to_the_31(kernels, device):
    world = World(device, torch.bfloat16, [20], page_size=8, size=10)
    stride = 2**31 // 3 // 256 * 256 + 256
    world.pages = world.pages.new_empty(4 * stride).as_strided((4, 8, 32), (stride, 32, 1))
    world.table = int32([[3, 0, 2, 1]], "cpu")
    world.assert_best(world.step(kernels, [20], 5)[1], 5)


def test_a_cache_with_too_many_slots_is_refused():
    with pytest.raises(ValueError, match="more slots than int32 can count"):
        Slots.of(torch.empty(2**26, 64, 4, device="meta"))
