"""Works out whether one way to serve a model fits a rank's memory, and what else would."""

import shlex
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

from k3_plugin.cli.plan.footprint import Footprint
from k3_plugin.errors import K3Error
from k3_plugin.serving.memory import LEAST_CONTEXT

# The rest of a rank's memory is left for activations, graphs and the host itself.
USABLE_SHARE = 0.9
_SEARCH_LIMIT = 2**40
# Tensor ranks talk at every layer, so a suggestion keeps them within a usual machine.
_USUAL_TP = 8


class Pools(NamedTuple):
    """The bytes for KDA states, for MLA pages, and for a draft model's pages."""

    kda: int
    mla: int
    draft: int


@dataclass(frozen=True)
class Deployment(ABC):
    """Holds what the operator asks for. Each host's subclass adds how that host uses memory."""

    model: Footprint
    usable_bytes: int  # of one rank
    context: int
    concurrency: int
    tp: int
    pp: int
    ep: bool
    nodes: int
    on_cpu: bool = False  # and maybe with weights that do not fit
    SHORTER_LAST_STAGES: ClassVar[int]  # how many never get a left-over layer

    @abstractmethod
    def pools(self) -> list[Pools]:
        """Returns what a rank of each stage reserves."""

    @abstractmethod
    def command(self, node: int) -> list[str]:
        """Returns the words that start the host on one machine."""

    def shell_command(self, node: int, projections: str) -> str:
        setting = [f"K3_PROJECTIONS={projections}"] * (projections != "exact")
        return shlex.join(setting + self.command(node))

    @property
    def names_dtype(self) -> bool:
        return not self.on_cpu or self.model.dtype != "bfloat16"

    @property
    def sizes_cache(self) -> bool:
        """Says whether the command sizes the cache. A CPU's default has room for one request."""
        return not self.on_cpu or self.concurrency > 1 or self.context > LEAST_CONTEXT

    def stages(self) -> list[range]:
        """Cuts the layers into even stages, and gives one more to some of the later ones."""
        size, left_over = divmod(self.model.config.num_layers, self.pp)
        longer = range(self.pp - self.SHORTER_LAST_STAGES)[::-1][:left_over]
        edges = accumulate((size + (stage in longer) for stage in range(self.pp)), initial=0)
        return [range(*pair) for pair in pairwise(edges)]

    def describe(self) -> dict[str, Any]:
        fits, projections = self.fits(), self.model.numerics.projections
        commands = [self.shell_command(node, projections) for node in range(self.nodes)]
        suggested = next((layout for layout in self._layouts() if layout.fits()), None)
        return {
            "fits": fits,
            "stages": list(self._stage_bytes()),
            "max_concurrency": self._largest("concurrency", _SEARCH_LIMIT),
            "max_context": self._largest("context", self.model.longest_context or _SEARCH_LIMIT),
            "suggested_layout": suggested and {"tp": suggested.tp, "pp": suggested.pp},
            "commands": commands if fits else [],
        }

    def fits(self) -> bool:
        return all(stage["total_bytes"] <= self.usable_bytes for stage in self._stage_bytes())

    def _stage_bytes(self) -> Iterator[dict[str, int]]:
        for layers, (kda, mla, draft) in zip(self.stages(), self.pools(), strict=True):
            weights = self.model.weight_bytes(layers, self.tp, self.ep)
            kda_layers, _ = self.model.count_layers(layers)
            replay = self.concurrency * kda_layers * self.model.replay_bytes(self.tp)
            speculation = replay + draft + self.model.draft_weight_bytes(self.tp)
            yield {
                "first_layer": layers[0],
                "last_layer": layers[-1],
                "weight_bytes": weights,
                "kda_bytes": kda,
                "mla_bytes": mla,
                "speculation_bytes": speculation,
                "total_bytes": weights + kda + mla + speculation,
            }

    def _largest(self, field: str, limit: int) -> int:
        """Finds the largest value of a field that fits, or 0 if even 1 does not."""
        values: Any = range(1, limit + 1)
        return bisect_left(values, True, key=lambda n: not replace(self, **{field: n}).fits())

    def _layouts(self) -> Iterator["Deployment"]:
        """Yields ever larger layouts: more tensor ranks up to a machine, and then more stages.

        Speculation rules out stages, so with it the tensor ranks go on past a machine.
        """
        config, widest = self.model.config, 1
        most = config.mla.heads if self.model.drafts else _USUAL_TP
        for tp in range(1, max(self.tp, most) + 1):
            with suppress(K3Error):
                self.model.check_ranks(tp, self.ep)
                yield replace(self, tp=(widest := tp), pp=1)
        if not self.model.drafts:
            yield from (replace(self, tp=widest, pp=pp) for pp in range(2, config.num_layers + 1))
