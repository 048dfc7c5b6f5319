"""Registers kernel launches with `torch.library`, so that tracers and profilers see one op."""

from collections.abc import Callable
from typing import ParamSpec, cast

import torch

Params = ParamSpec("Params")

_LIBRARY = torch.library.Library("k3", "FRAGMENT")


def library_op(
    name: str, *, mutates: tuple[str, ...]
) -> Callable[[Callable[Params, None]], Callable[Params, None]]:
    """Registers a function that writes into its arguments as the op `torch.ops.k3.<name>`."""

    def register(launch: Callable[Params, None]) -> Callable[Params, None]:
        # `torch.library.custom_op` would add tens of microseconds to each call of a decode step.
        _LIBRARY.define(name + torch.library.infer_schema(launch, mutates_args=mutates))
        _LIBRARY.impl(name, launch, "CompositeExplicitAutograd")
        torch.library.register_fake(f"k3::{name}", lambda *args, **kwargs: None, lib=_LIBRARY)
        return cast(Callable[Params, None], getattr(torch.ops.k3, name).default)

    return register
