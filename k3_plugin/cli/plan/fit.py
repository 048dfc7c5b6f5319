"""Sets what each host would reserve against a rank's memory."""

import shlex
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from k3_plugin.cli.plan.deployment import Deployment
from k3_plugin.cli.plan.footprint import Footprint
from k3_plugin.cli.plan.hosts import HOSTS, Host
from k3_plugin.errors import K3Error
from k3_plugin.model.parallel import check_degrees

_SEARCH_LIMIT = 2**40
# Tensor ranks talk at every layer, so a suggestion keeps them within a usual machine.
_USUAL_TP = 8


def make_plan(name: str, model: Footprint, wanted: Deployment) -> dict[str, Any]:
    _check(model, wanted)
    layers = range(model.config.num_layers)
    kda, mla = model.split(layers)
    state, token = len(kda) * model.state_bytes(), len(mla) * model.token_bytes
    hosts = {key: _OnHost(host, model).describe(name, wanted) for key, host in HOSTS.items()}
    return {
        "fits": any(host["fits"] for host in hosts.values()),
        "memory_bytes": wanted.memory,
        "usable_bytes": wanted.usable,
        "model": {
            "weight_bytes": model.weight_bytes(layers),
            "state_bytes": state,
            "token_bytes": token,
            "sequence_bytes": state + wanted.context * token,
            "all_mla_sequence_bytes": wanted.context * len(layers) * model.token_bytes,
        },
        "hosts": hosts,
    }


def _check(model: Footprint, wanted: Deployment) -> None:
    check_degrees(model.config, wanted.tp, wanted.tp if wanted.ep else 1, wanted.pp)
    if model.longest_context and wanted.context > model.longest_context:
        raise K3Error(
            f"--context {wanted.context} is past the model's limit of {model.longest_context}."
        )
    if wanted.tp * wanted.pp % wanted.nodes:
        raise K3Error(
            f"--nodes {wanted.nodes} must divide the {wanted.tp * wanted.pp} ranks, "
            "which is --tp times --pp."
        )


class _OnHost:
    def __init__(self, host: Host, model: Footprint) -> None:
        self.host, self.model = host, model
        self.weight_bytes = cache(model.weight_bytes)

    def describe(self, name: str, wanted: Deployment) -> dict[str, Any]:
        fits = self.fits(wanted)
        suggested = next(filter(self.fits, self.layouts(wanted)), None)
        commands = (self.host.command(name, self.model, wanted, n) for n in range(wanted.nodes))
        return {
            "fits": fits,
            "stages": list(self.stages(wanted)),
            "max_concurrency": _largest(lambda n: self.fits(replace(wanted, concurrency=n))),
            "max_context": _largest(
                lambda n: self.fits(replace(wanted, context=n)),
                self.model.longest_context or _SEARCH_LIMIT,
            ),
            "suggested_layout": suggested and {"tp": suggested.tp, "pp": suggested.pp},
            "commands": list(map(shlex.join, commands)) if fits else [],
        }

    def stages(self, wanted: Deployment) -> Iterator[dict[str, int]]:
        cuts = self.host.stages(self.model.config.num_layers, wanted.pp)
        for layers, pools in zip(cuts, self.host.pools(self.model, wanted), strict=True):
            weights = self.weight_bytes(layers, wanted.tp, wanted.ep)
            yield {
                "first_layer": layers[0],
                "last_layer": layers[-1],
                "weight_bytes": weights,
                "kda_bytes": pools.kda,
                "mla_bytes": pools.mla,
                "total_bytes": weights + sum(pools),
            }

    def fits(self, wanted: Deployment) -> bool:
        return all(stage["total_bytes"] <= wanted.usable for stage in self.stages(wanted))

    def layouts(self, wanted: Deployment) -> Iterator[Deployment]:
        """Wider until a machine is full, and then with more and more stages."""
        config, widest = self.model.config, 1
        for tp in range(1, max(wanted.tp, _USUAL_TP) + 1):
            try:
                check_degrees(config, tp, tp if wanted.ep else 1)
            except K3Error:
                continue
            yield replace(wanted, tp=(widest := tp), pp=1)
        yield from (replace(wanted, tp=widest, pp=pp) for pp in range(2, config.num_layers + 1))


def _largest(fits: Callable[[int], bool], limit: int = _SEARCH_LIMIT) -> int:
    """0 where even 1 does not fit."""
    return bisect_left(range(1, limit + 1), True, key=lambda n: not fits(n))
