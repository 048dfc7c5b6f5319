"""Times engines in turns.

A shared machine's bandwidth can halve within a minute, so only figures taken side by side compare.
"""

from collections.abc import Callable, Mapping
from statistics import median

LIMIT = "limit"


class Rounds:
    """Measures one case. Each contender runs once in each round."""

    def __init__(self, contenders: Mapping[str, Callable[[], float]], count: int) -> None:
        self.samples: dict[str, list[float]] = {name: [] for name in contenders}
        for _ in range(count):
            for name, run in contenders.items():
                self.samples[name].append(run())

    def ratios(self, name: str) -> dict[str, dict[str, float]]:
        """Divides `name`'s speed by each other contender's, round by round."""

        def spread(theirs: list[float]) -> dict[str, float]:
            ratios = [a / b for a, b in zip(self.samples[name], theirs, strict=True)]
            return {"median": median(ratios), "least": min(ratios), "most": max(ratios)}

        return {other: spread(theirs) for other, theirs in self.samples.items() if other != name}
