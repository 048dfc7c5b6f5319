"""Every check, in the order in which a host would meet the problem."""

from collections.abc import Iterator
from dataclasses import replace

from k3_plugin.cli.doctor.compute import check_device, check_kernels
from k3_plugin.cli.doctor.hosts import check_hosts
from k3_plugin.cli.doctor.tiers import check_tiers
from k3_plugin.cli.probing.device import default_device
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.errors import K3Error
from k3_plugin.serving.choices import choose
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.settings import Settings


def examine(deterministic: bool) -> Iterator[Check]:
    device = default_device()
    try:
        choices = choose(device.type, deterministic)
    except K3Error as error:
        choices = choose(device.type, deterministic, Settings())
        remedy = "Correct the variable, or unset it. The checks below assume the defaults."
        yield Check("settings", "failed", str(error), remedy)
    yield check_device(device)
    yield from check_hosts(choices)
    # On a GPU, the host's own model has a deterministic mode of its own.
    yield check_kernels(choices if choices.ours else replace(choices, numerics=Numerics()))
    yield from check_tiers()
