"""Which hosts are installed, whether they would load the plugin, and whose model would serve."""

import os
from collections.abc import Iterator
from importlib import import_module
from importlib.metadata import distributions, entry_points
from typing import NamedTuple

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from k3_plugin.cli.reporting.checks import Check
from k3_plugin.serving.selection import ModelChoice, choose_model
from k3_plugin.serving.settings import PluginMode


class Host(NamedTuple):
    name: str
    packages: tuple[str, ...]
    plugin_group: str
    allow_list: str  # the variable that limits which plugins it loads

    def version(self) -> str | None:
        found = (package for name in self.packages for package in distributions(name=name))
        return next((package.version for package in found), None)

    def tested_versions(self) -> str | None:
        """Asks the adapter that the host would find. None if it would find none."""
        for entry in entry_points(group=self.plugin_group, name="k3"):
            return import_module(entry.module).TESTED_VERSIONS
        return None


HOSTS = (
    Host("vllm", ("vllm",), "vllm.general_plugins", "VLLM_PLUGINS"),
    Host("sglang", ("sglang-cpu", "sglang"), "sglang.srt.plugins", "SGLANG_PLUGINS"),
)


def check_hosts(mode: PluginMode, device_type: str) -> Iterator[Check]:
    installed = {host: version for host in HOSTS if (version := host.version())}
    if not installed:
        wanted = " or ".join(host.name + (host.tested_versions() or "") for host in HOSTS)
        yield Check(
            "host",
            "failed",
            "neither vLLM nor SGLang is in this Python environment",
            f"Install {wanted} here, or install k3-plugin in the host's environment.",
        )
    for host, version in installed.items():
        yield (check := _check_loading(host, version, mode))
        choice = choose_model(mode, device_type)
        if check.status == "failed":
            choice = ModelChoice(False, "the plugin stays off")
        yield _check_model(host, choice, device_type)


def _check_loading(host: Host, version: str, mode: PluginMode) -> Check:
    if (tested := host.tested_versions()) is None:
        detail = f"{version} cannot find the plugin, which has no entry point here"
        return Check(host.name, "failed", detail, "Install k3-plugin with pip, not by PYTHONPATH.")

    allowed = os.environ.get(host.allow_list)
    # An empty list stops every plugin in vLLM, and none in SGLang.
    limited = allowed is not None if host.name == "vllm" else bool(allowed)
    if limited and "k3" not in map(str.strip, str(allowed).split(",")):
        detail = f"{version} skips the plugin, as {host.allow_list} does not name it"
        return Check(host.name, "failed", detail, f"Add k3 to {host.allow_list}, or unset it.")

    if Version(version).base_version in SpecifierSet(tested):
        return Check(host.name, "ok", f"{version}, within the tested {tested}")
    detail, install = f"{version}, outside the tested {tested}", f"Install {host.name}{tested}"
    if mode == "on":
        return Check(host.name, "warning", detail, f"{install}, or run `k3 verify --url` on it.")
    return Check(host.name, "failed", detail, f"{install}, or set K3_PLUGIN=on to try this one.")


def _check_model(host: Host, choice: ModelChoice, device_type: str) -> Check:
    name = f"{host.name} model"
    if choice.ours:
        return Check(name, "ok", f"k3-plugin's model class would serve: {choice.reason}")
    detail = f"the host's own model class and kernels would serve: {choice.reason}"
    if device_type != "cpu":
        return Check(name, "ok", detail)
    remedy = "They cannot start with no GPU. Let the plugin load, with K3_PLUGIN unset or on."
    return Check(name, "failed", detail, remedy)
