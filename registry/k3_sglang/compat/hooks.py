"""Where the plugin attaches itself, on any device.

SGLang is imported inside each function, as one of them runs before SGLang knows its platform.
"""

from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from k3_plugin.hosts.reach import MovedError, patches, uses
from k3_plugin.hosts.versions import finds_platform

_RUNNER_PARTS = "sglang.srt.model_executor.model_runner_components"
_BUILT_IN_PLATFORMS = ("cpu", "cuda", "rocm", "npu", "xpu", "musa", "mps", "mlu")


@uses(*(f"sglang.srt.platforms:_is_{name}_available" for name in _BUILT_IN_PLATFORMS))
def another_platform_works(ours: Callable[[], str | None]) -> bool:
    """Runs SGLang's detectors again, as it does not tell a platform plugin what else it found."""
    from sglang.srt import platforms
    from sglang.srt.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    if any(getattr(platforms, f"_is_{name}_available")() for name in _BUILT_IN_PLATFORMS):
        return True
    if find_spec("habana_frameworks"):  # SGLang serves on Gaudi with no platform class
        return True
    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP).values()
    return any(finds_platform(detect) for detect, _ in plugins if detect is not ours)


@uses("sglang.srt.runtime_context:publish")
def after_publish(prepare: Callable[[Any, str], None]) -> None:
    """Calls `prepare` once a process knows its model and role, which is after plugins load.

    An error raised there stops the process, and what a role does not need is never imported.
    """
    from sglang.srt import runtime_context
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    def hook(_: Any, server_args: Any, *, role: str, **others: Any) -> None:
        prepare(server_args, role)

    original = runtime_context.publish
    HookRegistry.register("sglang.srt.runtime_context.publish", hook, HookType.AFTER)
    HookRegistry.apply_hooks()
    if runtime_context.publish is original:  # the registry only logs its failures
        raise MovedError("the hook on runtime_context.publish was not applied")


@uses("sglang.srt.environ:envs.SGLANG_EXTERNAL_MODEL_PACKAGE")
def register_models(package: str) -> None:
    """Registers our models without importing SGLang's 300, as `ModelRegistry.register` would.

    A registry that starts from an external package imports them only when one is asked for.
    """
    from sglang.srt.environ import envs

    variable = envs.SGLANG_EXTERNAL_MODEL_PACKAGE
    with variable.override(variable.get() or package):
        registry = import_module("sglang.srt.models.registry")
    registry.ModelRegistry.models.update(registry.import_model_classes(package, strict=True))


@patches("sglang.srt.layers.attention.attention_registry:_create_linear_attention_backend")
def replace_linear_backend(_: Any, backend: Callable[[Any], Any]) -> Any:
    """Installs our KDA backend. For a Kimi config, SGLang would build its own."""
    return lambda runner, _: backend(runner)


@patches(f"{_RUNNER_PARTS}.weight_updater:WeightUpdater.load_rejection")
def reject_weight_updates(_: Any, message: str) -> Any:
    """Refuses an update before it starts. After one that fails, SGLang stops at its next step."""
    return lambda *_: message
