"""Declares and checks each *reach*: a place where we patch a host or use a private member of it.

A reach is written `"module:Owner.name"`. It is checked when it is used, so a renamed member gives
an error where a plain assignment would do nothing. `k3 doctor` checks them all on a new host.
"""

import inspect
import re
import sys
from collections.abc import Callable
from functools import cache, wraps
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, Concatenate, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

# The reaches of every adapter module that has been imported.
DECLARED: set[str] = set()
# What puts each of their stand-ins in place.
STAND_INS: list[Callable[[], None]] = []


class MovedError(RuntimeError):
    """The host no longer has something that the plugin reaches for."""


def patches(*reaches: str) -> Callable[[Callable[Concatenate[Any, P], Any]], Callable[P, None]]:
    """Declares a patch. Calling the decorated function applies it.

    For each reach, the function is given the host's original ahead of the caller's arguments, and
    returns the replacement.
    """
    DECLARED.update(reaches)

    def decorate(replacement_for: Callable[Concatenate[Any, P], Any]) -> Callable[P, None]:
        @wraps(replacement_for)
        def apply(*args: P.args, **kwargs: P.kwargs) -> None:
            for owner, name in [check(reach) for reach in reaches]:
                setattr(owner, name, replacement_for(getattr(owner, name), *args, **kwargs))

        return apply

    return decorate


def uses(*reaches: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Declares what a function reads or sets in a host. Calling the function checks it first."""
    DECLARED.update(reaches)

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def checked(*args: P.args, **kwargs: P.kwargs) -> T:
            for reach in reaches:
                check(reach)
            return function(*args, **kwargs)

        return checked

    return decorate


def stands_in_for(reach: str) -> Callable[[Callable[[], Any]], Callable[[], None]]:
    """Declares a stand-in for a host's module that cannot be imported, such as one for a GPU.

    Calling the decorated function replaces the module with one that has only the member which
    `reach` names. The function returns that member.
    """
    module, _, name = reach.partition(":")

    def decorate(member: Callable[[], Any]) -> Callable[[], None]:
        @wraps(member)
        def apply() -> None:
            try:
                spec: Any = find_spec(module)
            except ImportError:
                spec = None
            if not spec or not re.search(rf"\b{name}\b", Path(spec.origin).read_text("utf-8")):
                raise MovedError(f"{reach} has moved")
            sys.modules[module] = module_from_spec(spec)
            setattr(sys.modules[module], name, member())

        STAND_INS.append(apply)
        return apply

    return decorate


def inherits(*names: str) -> Callable[[T], T]:
    """Declares and checks the private members of its first base that a class uses or overrides."""

    def decorate(subclass: Any) -> Any:
        base = subclass.__bases__[0]
        for name in names:
            DECLARED.add(reach := f"{base.__module__}:{base.__qualname__}.{name}")
            check(reach)
        return subclass

    return decorate


@cache
def check(reach: str) -> tuple[Any, str]:
    """Returns the owner and the name of a reach, or raises `MovedError`."""
    module, _, path = reach.partition(":")
    owner_path, _, name = path.rpartition(".")
    try:
        owner = resolve_name(f"{module}:{owner_path}")
    except (ImportError, AttributeError) as error:
        raise MovedError(f"{reach} has moved: {error}") from None
    if not (hasattr(owner, name) or _is_defined_in_source(owner, name)):
        raise MovedError(f"{reach} has moved")
    return owner, name


def _is_defined_in_source(owner: Any, name: str) -> bool:
    """Finds what `hasattr` cannot: an instance's attribute, a field, or a conditional import."""
    definition = re.compile(rf"(self\.|^\s*){name} *[:=,]", re.MULTILINE)
    owners = owner.__mro__[:-1] if isinstance(owner, type) else [owner]
    return any(definition.search(inspect.getsource(inspect.getmodule(o) or o)) for o in owners)
