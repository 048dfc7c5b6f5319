"""Every check, in the order in which a host would meet the problem."""

from collections.abc import Iterator

from k3_plugin.cli.doctor.compute import check_device, check_kernels
from k3_plugin.cli.doctor.hosts import check_hosts
from k3_plugin.cli.doctor.tiers import check_tiers
from k3_plugin.cli.probing.device import default_device
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.errors import K3Error
from k3_plugin.serving.settings import Settings


def examine() -> Iterator[Check]:
    try:
        settings = Settings.from_environment()
    except K3Error as error:
        settings = Settings()
        remedy = "Correct the variable, or unset it. The checks below assume the defaults."
        yield Check("settings", "failed", str(error), remedy)
    device = default_device()
    yield check_device(device)
    yield from check_hosts(settings.plugin, device.type)
    yield check_kernels(settings.kernels, device)
    yield from check_tiers()
