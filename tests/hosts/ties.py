"""Lets a comparison pass whichever way rounding settles a router's near-tie.

Where two experts score almost alike, a host and the reference may choose differently, and both
are right. The outputs then differ by far more than any tolerance.
"""

from dataclasses import replace
from functools import cache

import torch

from k3_kernels.kernel_set import load_kernels
from k3_kernels.routing.reference import route
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.model.config import K3Config
from k3_plugin.serving.loading import load_model

NEAR = 1e-5
MOST_ATTEMPTS = 32


class Router:
    """The reference router. A tie is named by the router's call and the token within it."""

    def __init__(self):
        self.start(frozenset())

    def start(self, flipped):
        self.flipped, self.ties, self.calls = flipped, [], 0

    def __call__(self, logits, bias, routing):
        self.calls += 1
        if routing.top_k == len(bias):
            return route(logits, bias, routing)
        ranked = route(logits, bias, replace(routing, top_k=routing.top_k + 1))[0].long()
        last, runner_up = (logits.sigmoid() + bias).gather(1, ranked[:, -2:]).unbind(1)
        bias = bias.repeat(len(logits), 1)
        for token in torch.nonzero((last - runner_up).abs() < NEAR).flatten().tolist():
            self.ties.append((self.calls, token))
            if (self.calls, token) in self.flipped:
                bias[token, ranked[token, -1]] += 2 * NEAR
        return route(logits, bias, routing)


ROUTER = Router()


@cache
def reference_model(folder, numerics=None):
    cpu, config = torch.device("cpu"), K3Config.from_dict(read_json(folder / "config.json"))
    kernels = replace(load_kernels("reference", cpu), route=ROUTER)
    return load_model(folder, config, kernels, cpu, torch.float32, numerics=numerics)


def allowing_ties(check):
    """Calls `check`, which runs a `reference_model` and asserts, until a choice of ties passes."""
    attempts, failures = [frozenset()], []
    for flipped in attempts:
        ROUTER.start(flipped)
        try:
            return check()
        except AssertionError as failure:
            failures.append(failure)
            more = [flipped | {tie} for tie in ROUTER.ties if flipped | {tie} not in attempts]
            attempts += more[: MOST_ATTEMPTS - len(attempts)]
        finally:
            ROUTER.start(frozenset())
    raise failures[0]
