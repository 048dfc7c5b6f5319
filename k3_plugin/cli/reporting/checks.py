"""Holds and prints the outcomes of the checks in `k3 doctor` and `k3 verify`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from k3_plugin.cli.reporting.text import printable


@dataclass(frozen=True)
class Check:
    name: str
    status: Literal["ok", "warning", "failed"]
    detail: str
    remedy: str | None = None


def all_pass(checks: Iterable[Check]) -> bool:
    return all(check.status != "failed" for check in checks)


def lines(checks: list[Check]) -> Iterator[str]:
    width = max(len(check.name) for check in checks)
    for check in checks:
        status = check.status if check.status == "ok" else check.status.upper()
        yield f"{status:7}  {check.name:{width}}  {printable(check.detail)}"
        if check.remedy:
            yield f"{'':7}  {'':{width}}  {check.remedy}"
