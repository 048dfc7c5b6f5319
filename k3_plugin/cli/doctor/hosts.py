"""Which hosts are installed, whether they would load the plugin, and whose model would serve."""

import os
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib import import_module
from importlib.metadata import Distribution, distributions, entry_points
from typing import NamedTuple

from k3_plugin.cli.doctor.trial import try_host
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.hosts import trials
from k3_plugin.hosts.versions import is_tested
from k3_plugin.serving.choices import Choices


class Host(NamedTuple):
    name: str
    packages: tuple[str, ...]
    plugin_group: str
    allow_list: str  # the variable that limits which plugins it loads

    def installed(self) -> Distribution | None:
        return next((found for name in self.packages for found in distributions(name=name)), None)

    def tested_versions(self) -> str | None:
        """Asks the adapter that the host would find. None if it would find none."""
        for entry in entry_points(group=self.plugin_group, name="k3"):
            return import_module(entry.module).TESTED_VERSIONS
        return None


HOSTS = (
    Host("vllm", ("vllm",), "vllm.general_plugins", "VLLM_PLUGINS"),
    Host("sglang", ("sglang-cpu", "sglang"), "sglang.srt.plugins", "SGLANG_PLUGINS"),
)


def check_hosts(choices: Choices) -> Iterator[Check]:
    installed = {host: package for host in HOSTS if (package := host.installed())}
    if not installed:
        wanted = " or ".join(host.name + (host.tested_versions() or "") for host in HOSTS)
        detail = "neither vLLM nor SGLang is in this Python environment"
        remedy = f"Install {wanted} here, or install k3-plugin in the host's environment."
        yield Check("host", "failed", detail, remedy)
    for host, package in installed.items():
        yield (check := _check_loading(host, package, choices.settings.plugin))
        off = replace(choices, ours=False, reason="the plugin stays off")
        yield _check_model(host, off if check.status == "failed" else choices)


def _check_loading(host: Host, package: Distribution, mode: str) -> Check:
    version = package.version
    if (tested := host.tested_versions()) is None:
        detail = f"{version} cannot find the plugin, which has no entry point here"
        return Check(host.name, "failed", detail, "Install k3-plugin with pip, not by PYTHONPATH.")

    allowed = os.environ.get(host.allow_list)
    # An empty list stops every plugin in vLLM, and none in SGLang.
    limited = allowed is not None if host.name == "vllm" else bool(allowed)
    if limited and "k3" not in map(str.strip, str(allowed).split(",")):
        detail = f"{version} skips the plugin, as {host.allow_list} does not name it"
        return Check(host.name, "failed", detail, f"Add k3 to {host.allow_list}, or unset it.")

    if is_tested(version, tested):
        return Check(host.name, "ok", f"{version}, within the tested {tested}")
    detail, install = f"{version}, outside the tested {tested}", f"Install {host.name}{tested}"
    if not trials.has_passed(package.name, version):
        if mode == "off":
            return Check(host.name, "failed", detail, f"{install}, or unset K3_PLUGIN to try it.")
        print(f"Trying {host.name} {version}. This takes a few minutes.", file=sys.stderr)
        if problems := try_host(host.name):
            detail += f", failed its trial: {'; '.join(dict.fromkeys(problems))}"
            remedy = f"{install}, or a k3-plugin that is tested with this version."
            return Check(host.name, "warning" if mode == "on" else "failed", detail, remedy)
        trials.remember_pass(package.name, version)
    return Check(host.name, "ok", f"{detail}, passed its trial, so the plugin is on")


def _check_model(host: Host, choices: Choices) -> Check:
    name = f"{host.name} model"
    if choices.ours:
        return Check(name, "ok", f"k3-plugin's model class would serve: {choices.reason}")
    detail = f"the host's own model class and kernels would serve: {choices.reason}"
    if choices.device_type == "cpu":
        remedy = "They cannot start with no GPU. Let the plugin load, with K3_PLUGIN unset or on."
        return Check(name, "failed", detail, remedy)
    if choices.numerics.rounds_weights:
        remedy = f"They have no {choices.numerics.projections} mode. Unset K3_PROJECTIONS."
        return Check(name, "failed", detail, remedy)
    return Check(name, "ok", detail)
