"""Runs a CPU's decode steps from recordings, which spares them some 2,000 calls from Python."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from logging import Logger

from torch import Tensor

from k3_kernels.kda import KdaCache
from k3_kernels.kda.replay import Replay
from k3_kernels.mla import MlaCache
from k3_kernels.recording import Recording
from k3_plugin.model.source import Source
from k3_plugin.model.stack import K3Model
from k3_plugin.model.step import Residual, Step
from k3_plugin.model.taps import Taps

# A larger step reads so many experts that Python's share is small.
MOST_TOKENS = 20
_MOST_RECORDINGS = 64
_LEAST_TABLE_WIDTH = 1024


class RecordingModel(K3Model):
    """Records the first decode step of each shape, and plays that for the later ones."""

    def __init__(self, source: Source, logger: Logger) -> None:
        super().__init__(source)
        self.steps_played = 0
        self._logger, self._said = logger, set[str]()
        self._recorded: OrderedDict[Hashable, _RecordedStep] = OrderedDict()

    def __call__(
        self, inputs: Tensor | Residual, step: Step | None, taps: Taps | None = None
    ) -> Tensor | Residual:
        tensors = list(inputs) if isinstance(inputs, Residual) else [inputs]
        if step is None or len(tensors[0]) > MOST_TOKENS:
            return super().__call__(inputs, step, taps)
        layers, kda_layers = self.placement.layers, self.config.kda_layers
        drafted = any(map(step.replay, kda_layers.intersection(layers)))
        if step.sequences.max_query_len > 1 and not drafted:
            return super().__call__(inputs, step, taps)

        taps = taps or Taps((), mixed=False)
        survey = _Survey(step, layers, kda_layers)
        key = (len(tensors[0]), drafted, tuple(taps.layers), taps.mixed, survey.layout)
        if (recorded := self._recorded.get(key)) is None:
            recorded = self._record(key, tensors, survey, taps)
        elif recorded.recording.spoiled_by:
            return super().__call__(inputs, step, taps)
        else:
            self._recorded.move_to_end(key)
            recorded.load(tensors, survey)
            recorded.recording.play()
            self.steps_played += 1

        # The next play overwrites these, and a host may keep them for longer.
        taps.states.extend(state.clone() for state in recorded.taps.states)
        if isinstance(recorded.outputs, Residual):
            return Residual(*map(Tensor.clone, recorded.outputs))
        return recorded.outputs.clone()

    def _record(
        self, key: Hashable, tensors: list[Tensor], survey: "_Survey", taps: Taps
    ) -> "_RecordedStep":
        recorded = _RecordedStep(tensors, survey, taps)
        inputs = Residual(*recorded.inputs) if len(tensors) > 1 else recorded.inputs[0]
        with recorded.recording.record():
            recorded.outputs = super().__call__(inputs, recorded, recorded.taps)
        self._recorded[key] = recorded
        if len(self._recorded) > _MOST_RECORDINGS:
            self._recorded.popitem(last=False)
        self._report(recorded.recording)
        return recorded

    def _report(self, recording: Recording) -> None:
        if call := recording.spoiled_by:
            log, line = self._logger.warning, f"A decode step runs slowly, as it uses {call}."
        else:
            calls = f"{recording.launches} calls in C++ and {recording.python_calls} in Python"
            log, line = self._logger.info, f"Recorded a decode step: {calls}."
        if line not in self._said:
            self._said.add(line)
            log("%s", line)


class _Survey:
    """Lists a step's caches, and the tensors of indices that say which parts of them it uses."""

    def __init__(self, step: Step, layers: range, kda_layers: frozenset[int]) -> None:
        self.step, self.sequences = step, step.sequences
        self.kda = {layer: step.kda_cache(layer) for layer in layers if layer in kda_layers}
        self.mla = {layer: step.mla_cache(layer) for layer in layers if layer not in kda_layers}

        pools = [cache.pages for cache in self.mla.values()]
        uses: list[Tensor | None] = [self.sequences.query_start, self.sequences.lengths]
        uses += [cache.page_table for cache in self.mla.values()]
        for cache in self.kda.values():
            pools += cache.history, cache.state
            uses += cache.slots, cache.snapshot_after, cache.snapshot_slots
        # Most layers share their indices, so only a few need copying.
        self.indices = {id(tensor): tensor for tensor in uses if tensor is not None}
        numbers = {key: number for number, key in enumerate(self.indices)}
        self.layout = (
            tuple(map(Tensor.data_ptr, pools)),
            tuple(map(numbers.get, map(id, uses))),
            tuple(map(_room_for, self.indices.values())),
        )


class _RecordedStep:
    """A recording, and the `Step` that it was made with, whose tensors keep their addresses."""

    outputs: Tensor | Residual

    def __init__(self, inputs: list[Tensor], survey: _Survey, taps: Taps) -> None:
        self.recording, self.taps = Recording(), Taps(taps.layers, taps.mixed)
        self.inputs = [tensor.new_empty(tensor.shape) for tensor in inputs]
        held = {key: tensor.new_zeros(_room_for(tensor)) for key, tensor in survey.indices.items()}
        self._indices = list(held.values())
        self._mla = {
            layer: replace(cache, page_table=held[id(cache.page_table)])
            for layer, cache in survey.mla.items()
        }
        self._kda = {
            layer: replace(
                cache,
                slots=held[id(cache.slots)],
                snapshot_after=held.get(id(cache.snapshot_after)),
                snapshot_slots=held.get(id(cache.snapshot_slots)),
            )
            for layer, cache in survey.kda.items()
        }
        self.load(inputs, survey)

    def load(self, inputs: list[Tensor], survey: _Survey) -> None:
        for held, given in zip(self.inputs, inputs, strict=True):
            held.copy_(given)
        for held, given in zip(self._indices, survey.indices.values(), strict=True):
            (held[:, : given.shape[1]] if given.dim() == 2 else held).copy_(given)
        # What runs `in_python` sees the current step's bounds and drafts.
        starts, lengths = self._indices[:2]
        self.sequences = replace(survey.sequences, query_start=starts, lengths=lengths)
        self._current = survey.step

    def kda_cache(self, layer: int) -> KdaCache:
        return self._kda[layer]

    def mla_cache(self, layer: int) -> MlaCache:
        return self._mla[layer]

    def replay(self, layer: int) -> Replay | None:
        return self._current.replay(layer)


def _room_for(indices: Tensor) -> tuple[int, ...]:
    """Returns the shape to hold indices in. A page table gets room to grow."""
    if indices.dim() == 1:
        return indices.shape
    rows, width = indices.shape
    return rows, max(1 << (width - 1).bit_length(), _LEAST_TABLE_WIDTH)
