"""Finds other projects' kernels. A host's are loaded by path, so an unpacked wheel will do."""

import os
import sys
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

import torch
import triton
import triton.language as tl

from k3_kernels.triton_runtime import current_gpu


class MissingPeerError(LookupError):
    pass


def fla(module: str) -> ModuleType:
    os.environ.setdefault("FLA_FLASH_KDA", "0")  # its Triton kernels are the peer
    os.environ.setdefault("FLA_CACHE_RESULTS", "0")  # what it tunes on a shared GPU must not last
    if PathFinder.find_spec("fla") is None:
        raise MissingPeerError("fla-core is not installed")
    loaded = import_module(f"fla.{module}")
    _suit_interpreter(_modules_of("fla").values())
    return loaded


def vllm(module: str) -> ModuleType:
    gpu, on_gpu = current_gpu(), not triton.knobs.runtime.interpret
    platform = SimpleNamespace(
        is_cuda_alike=lambda: on_gpu,
        is_cuda=lambda: on_gpu and not gpu.is_amd,
        is_rocm=lambda: gpu.is_amd,
        is_xpu=lambda: False,
        is_arch_support_pdl=lambda: gpu.overlaps_launches,
        is_device_capability_family=lambda family: False,  # its Triton kernels are the peer
        get_device_name=torch.cuda.get_device_name,
        get_device_capability=torch.cuda.get_device_properties,  # both have `major` and `minor`
        has_device_capability=lambda least, **_: (
            torch.cuda.get_device_capability() >= divmod(least, 10)
        ),
    )
    kernels = "vllm.models.kimi_k3.nvidia.ops"
    real = [kernels, "vllm.third_party.flash_linear_attention", "vllm.utils.math_utils"]
    names = {"current_platform": platform, "triton": triton, "tl": tl}
    names["async_tensor_h2d"] = torch.Tensor.to
    names["cuda_get_device_properties"] = lambda index, keys, **_: [
        getattr(torch.cuda.get_device_properties(index), key) for key in keys
    ]
    return _HostFiles("vllm", real, names).load(f"{kernels}.{module}")


def sglang(module: str) -> ModuleType:
    names = {"is_npu": lambda: False, "bind_or_assign": lambda old, new: new}
    return _HostFiles("sglang", [f"sglang.{module}"], names).load(f"sglang.{module}")


def with_weight(weight: Any, **attributes: Any) -> SimpleNamespace:
    """Stands for a host's layer, where a kernel's wrapper only reads its attributes."""
    return SimpleNamespace(weight=weight, **attributes)


class _HostFiles:
    """Imports a host's modules under `real`, and fakes the others with `names` and mocks."""

    def __init__(self, host: str, real: Sequence[str], names: dict[str, Any]) -> None:
        spec = PathFinder.find_spec(host)
        if spec is None or not spec.submodule_search_locations:
            raise MissingPeerError(f"{host} is neither installed nor under a --peers folder")
        self.host, self.real, self.names = host, tuple(real), names
        self.root = Path(next(iter(spec.submodule_search_locations)))

    def load(self, module: str) -> ModuleType:
        if not self._path(module).is_file():
            raise MissingPeerError(f"{self._path(module)} does not exist")
        imported = self._forget_host()
        sys.meta_path.insert(0, self)
        try:
            return import_module(module)
        finally:
            sys.meta_path.remove(self)
            _suit_interpreter(self._forget_host().values())
            sys.modules.update(imported)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] != self.host:
            return None
        if name.startswith(self.real) and self._path(name).is_file():
            return PathFinder.find_spec(name, [str(self._path(name).parent)])
        return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        def attribute(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            return self.names.get(name, MagicMock())

        vars(module)["__getattr__"] = attribute

    def _path(self, module: str) -> Path:
        return self.root.joinpath(*module.split(".")[1:]).with_suffix(".py")

    def _forget_host(self) -> dict[str, ModuleType]:
        return {name: sys.modules.pop(name) for name in _modules_of(self.host)}


def _modules_of(package: str) -> dict[str, ModuleType]:
    return {name: m for name, m in sys.modules.items() if name.partition(".")[0] == package}


class _Counter(int):
    def to(self, dtype: tl.dtype) -> tl.tensor:
        return tl.cast(int(self), dtype)


def _suit_interpreter(modules: Iterable[ModuleType]) -> None:
    """Adapts peers to the interpreter, which misses `exp = tl.exp` and loops over plain ints."""

    def late(name: str) -> Any:
        return lambda *args, **kwargs: getattr(tl, name)(*args, **kwargs)

    for names in map(vars, modules if triton.knobs.runtime.interpret else ()):
        for alias in ("exp", "exp2", "log", "log2", "gather"):
            if names.get(alias) is getattr(tl, alias):
                names[alias] = late(alias)
        if "tl" in names:
            names["range"] = lambda *bounds: list(map(_Counter, range(*bounds)))
