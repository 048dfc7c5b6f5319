"""Reads typed values from a config file, with errors that name the field."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NoReturn

from k3_plugin.errors import K3Error


@dataclass(frozen=True)
class Fields:
    """Wraps one JSON object of the file. A field that is null counts as absent."""

    values: Mapping[str, Any]
    path: str = ""
    file: str = "config.json"

    def __contains__(self, name: str) -> bool:
        return self.values.get(name) is not None

    def refuse(self, name: str, problem: str) -> NoReturn:
        raise K3Error(
            f"{self.file}: {self.path}{name} {problem}. "
            "Correct the field, or fetch the config that was released with these weights."
        )

    def get(self, name: str, default: Any = None) -> Any:
        if name in self:
            return self.values[name]
        return self.refuse(name, "is missing") if default is None else default

    def section(self, name: str) -> "Fields":
        if not isinstance(value := self.get(name), Mapping):
            self.refuse(name, f"must be an object, not {value!r}")
        return Fields(value, f"{self.path}{name}.", self.file)

    def count(self, name: str, default: int | None = None, minimum: int = 1) -> int:
        value = self.get(name, default)
        if type(value) is not int or value < minimum:
            self.refuse(name, f"must be a whole number of at least {minimum}, not {value!r}")
        return value

    def optional_count(self, name: str) -> int | None:
        return self.count(name) if name in self else None

    def number(self, name: str, default: float | None = None, sign: int = 1) -> float:
        value = self.get(name, default)
        if type(value) not in (int, float) or not 0 < sign * value < math.inf:
            self.refuse(
                name, f"must be a number {'above' if sign > 0 else 'below'} 0, not {value!r}"
            )
        return float(value)

    def optional_number(self, name: str, sign: int = 1) -> float | None:
        return self.number(name, sign=sign) if name in self else None

    def flag(self, name: str, default: bool = False) -> bool:
        if not isinstance(value := self.get(name, default), bool):
            self.refuse(name, f"must be true or false, not {value!r}")
        return value

    def one_of(self, name: str, *supported: Any) -> Any:
        """Reads a field that must hold one of the `supported` values. The first is the default."""
        if (value := self.get(name, supported[0])) not in supported:
            self.refuse(
                name, f"is {value!r}, but only {' or '.join(map(repr, supported))} is supported"
            )
        return value
