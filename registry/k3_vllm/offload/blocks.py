"""Describes one worker's cache tensors to the tiered cache, and finds pages and snapshots there."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.core.single_type_kv_cache_manager import SlidingWindowManager
from vllm.v1.kv_cache_interface import MambaSpec

from k3_plugin.cache.api import PAGE_TOKENS, Array, Draft, Kind, UnknownLayoutError, Views
from k3_plugin.model.config import K3Config
from k3_vllm.offload.arrays import describe
from k3_vllm.offload.pools import NULL_BLOCK, Places, Pool, Share, find_tokens

Tables = Mapping[int, list[int]]  # a request's blocks, by cache group


class Contents(NamedTuple):
    """The arrays that a pipeline stage keeps. A stage may lack any of the three."""

    page: list[Array]
    snapshot: list[Array]
    draft: Draft | None


class Stretch:
    """A copy of some tokens, for memory that cannot be viewed whole: it is in several blocks, or
    on several ranks."""

    def __init__(self, pools: list[Pool], places: Mapping[int, Places], tokens: int) -> None:
        self._places = places
        self._values = [(pool, pool.blank(tokens)) for pool in pools]

    def read(self) -> None:
        """Copy in this rank's tokens. The rest stay zero."""
        for pool, values in self._values:
            pool.read(self._places[pool.group], values)

    def add_other_ranks(self, groups: set[int], ranks: Any) -> None:
        """Fill in the tokens of `groups` that other ranks hold. All of them must call this."""
        shared = [values.view(torch.uint8) for pool, values in self._values if pool.group in groups]
        joined = torch.cat([values.flatten() for values in shared])
        torch.distributed.all_reduce(joined, group=ranks.device_group)  # each byte is 0 but on one
        for values, whole in zip(shared, joined.split([v.numel() for v in shared]), strict=True):
            values.copy_(whole.view(values.shape))

    def write(self) -> None:
        """Put this rank's tokens into their blocks."""
        for pool, values in self._values:
            pool.write(self._places[pool.group], values)

    def views(self, tokens: slice = slice(None)) -> Views:
        return _by_name((pool, pool.shaped(values[:, tokens])) for pool, values in self._values)


class Blocks:
    """One worker's tensors. vLLM puts layers in groups, and gives a request blocks in each."""

    def __init__(
        self, config: Any, groups: Any, caches: dict[str, Tensor], model: K3Config, share: Share
    ) -> None:
        self._groups, self._share = groups, share
        self._states: list[tuple[int, Tensor, Tensor]] = []
        own: dict[int, list[Pool]] = defaultdict(list)  # by layer
        drafts: dict[int, list[Pool]] = defaultdict(list)
        kda_layers = []
        for layer, name, number in sorted(_cached_layers(groups, caches)):
            module = config.compilation_config.static_forward_context[name]
            spec = groups[number].kv_cache_specs[name]
            if isinstance(spec, MambaSpec) and not module.is_draft_layer:
                self._states.append((number, *_state_and_history(module.kv_cache, model)))
                kda_layers.append(layer)
            else:
                arrays = describe(name, caches[name], spec, config)
                pools = [Pool(array, number, runs) for array, runs in arrays]
                (drafts if module.is_draft_layer else own)[layer] += pools

        held = sorted([*own, *kda_layers])
        self.layers = range(held[0], held[-1] + 1)
        expected = [layer for layer in self.layers if layer in model.kda_layers]
        if held != list(self.layers) or kda_layers != expected or held[-1] >= model.num_layers:
            raise UnknownLayoutError(f"its caches are {sorted(caches)}")
        for pools in (*own.values(), *drafts.values()):  # the rows first, as the keys expect
            pools.sort(key=lambda pool: not pool.array.name.endswith("rows"))
        self.paged = [pool for pools in own.values() for pool in pools]
        self.windowed: list[Pool] = []
        self.window = 0  # the tokens of a draft's sliding window, which go with each snapshot
        draft = self._add_draft(list(drafts.values())) if drafts else None
        ranks = config.parallel_config.tensor_parallel_size
        self.contents = Contents(_common_arrays(list(own.values())), self._snapshot(ranks), draft)
        # The groups whose pages are spread over ranks.
        self.dealt = {
            p.group for p in self.paged if share.ranks > 1 and groups[p.group].dcp_sharded
        }

    def page(self, tables: Tables, index: int) -> Views:
        return _by_name((pool, pool.page(tables[pool.group], index)) for pool in self.paged)

    def state(self, blocks: Mapping[int, int]) -> Views:
        return {
            "state": [states[blocks[group]] for group, states, _ in self._states],
            "history": [histories[blocks[group]] for group, _, histories in self._states],
        }

    def stretch(self, pools: list[Pool], tables: Tables, tokens: range, first: int = 0) -> Stretch:
        """Make room for a copy of `tokens`. Those before `first` are neither read nor written."""
        places = {}
        for number, device in {pool.group: pool.runs.device for pool in pools}.items():
            group = self._groups[number]
            share = self._share if group.dcp_sharded else Share()
            found = find_tokens(tokens, first, tables[number], group.block_size, share)
            places[number] = Places(*torch.from_numpy(found).to(device, non_blocking=True))
        return Stretch(pools, places, len(tokens))

    def samples(self) -> tuple[Views, Views]:
        """Return a page and a snapshot, for the tiered cache to check against the layout."""
        page = _by_name((pool, pool.shaped(pool.blank(PAGE_TOKENS))) for pool in self.paged)
        window = _by_name((pool, pool.shaped(pool.blank(self.window))) for pool in self.windowed)
        return page, {**self.state(defaultdict(int)), **window}

    def zero_unrestored(self, tables: Tables, tokens: range) -> None:
        """Zero the blocks that a restore fills only in part. vLLM's kernels may read the rest."""
        for pool in (*self.paged, *self.windowed):
            size = self._groups[pool.group].block_size
            size *= self._share.ranks if pool.group in self.dealt else 1
            blocks = tables[pool.group][tokens.start // size : -(-tokens.stop // size)]
            is_windowed = self._window_of(pool)
            for block in blocks if is_windowed else blocks[-1:]:
                if block != NULL_BLOCK:
                    pool.zero(block)

    def _snapshot(self, ranks: int) -> list[Array]:
        if not self._states:
            return []
        _, states, histories = self._states[0]
        (_, heads, values, keys), rows = states.shape, histories.shape[1]
        return [
            Array("state", states.dtype, (heads * ranks, values, keys), split_axis=0),
            Array("history", histories.dtype, (rows, 3, heads * ranks, keys), split_axis=2),
        ]

    def _add_draft(self, layers: list[list[Pool]]) -> Draft:
        pools = [pool for pools in layers for pool in pools]
        if len(windows := {self._window_of(pool) for pool in pools}) > 1:
            raise UnknownLayoutError(f"its draft's layers have the windows {sorted(windows)}")
        self.window = windows.pop()
        for pool in pools:
            *heads, tokens, width = pool.array.shape
            shape = (*heads, self.window or tokens, width)
            pool.array = replace(pool.array, name=f"vllm draft {pool.array.name}", shape=shape)
        (self.windowed if self.window else self.paged).extend(pools)
        return Draft(Kind.STATE if self.window else Kind.PAGE, len(layers), _common_arrays(layers))

    def _window_of(self, pool: Pool) -> int:
        group = self._groups[pool.group]
        slides = issubclass(group.manager_cls, SlidingWindowManager)
        return group.manager_config.params.sliding_window if slides else 0


def _cached_layers(groups: Any, caches: Mapping[str, Tensor]) -> Iterator[tuple[int, str, int]]:
    for number, group in enumerate(groups):
        for name in group.layer_names:
            if name in caches and not name.endswith(".spare"):
                yield extract_layer_index(name), name, number


def _state_and_history(tensors: Any, model: K3Config) -> tuple[Tensor, Tensor]:
    if len(tensors) != 2:
        raise UnknownLayoutError(f"a KDA layer keeps {len(tensors)} tensors")
    histories, states = tensors
    histories = histories.mT if is_conv_state_dim_first() else histories
    # Speculation adds rows for the drafts, which hold nothing between steps.
    histories = histories[:, : model.kda.conv_taps - 1]
    return states, histories.unflatten(2, (3, states.shape[1], -1))


def _common_arrays(layers: list[list[Pool]]) -> list[Array]:
    described = [[pool.array for pool in pools] for pools in layers]
    if other := next((arrays for arrays in described if arrays != described[0]), None):
        raise UnknownLayoutError(f"one layer holds {described[0]}, and another {other}")
    return described[0] if described else []


def _by_name(views: Iterator[tuple[Pool, Tensor]]) -> Views:
    named = defaultdict(list)
    for pool, view in views:
        named[pool.array.name].append(view)
    return dict(named)
