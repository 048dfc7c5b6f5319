"""Times two tensor-parallel ranks beside one rank that has the threads of both."""

from functools import partial
from statistics import median
from typing import Any

from k3_plugin.cli.bench.engine import Engine
from k3_plugin.cli.bench.rounds import Rounds
from k3_plugin.errors import K3Error

FLAGS = ("--tensor-parallel-size", "2")
# The two differ by less than a shared machine does from minute to minute, so turns are short.
_STEPS, _TURNS_A_REPEAT = 8, 2


def check_threads(threads: int) -> None:
    if threads % 2:
        raise K3Error(f"The ranks case halves the threads, and there are {threads}. Set --threads.")


def measure(one: Engine, two: Engine, repeats: int) -> dict[str, Any]:
    if "ranks exchange tensors through shared memory" not in two.server.log:
        raise two.server.failure("does not run its ranks on shared memory")
    timers = {"one_rank": partial(_decode, one), "two_ranks": partial(_decode, two)}
    Rounds(timers, 1)  # maps the weights, and records a step
    rounds = Rounds(timers, repeats * _TURNS_A_REPEAT)
    speeds = {name: median(samples) for name, samples in rounds.samples.items()}
    return {"tokens_per_second": speeds, "ratio": rounds.ratios("two_ranks")["one_rank"]}


def _decode(engine: Engine) -> float:
    arrivals = engine.generate(engine.prompt(1), _STEPS + 1).arrivals
    return _STEPS / (arrivals[-1] - arrivals[0])
