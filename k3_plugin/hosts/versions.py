"""Keeps the plugin out of a host whose internals it has not been tested with."""

import multiprocessing
from functools import cache
from importlib.metadata import version
from logging import Logger

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from k3_plugin.serving.settings import plugin_mode


@cache
def may_extend(host: str, tested: str, logger: Logger) -> bool:
    """Never raises, since platform discovery would swallow the error."""
    if plugin_mode() == "off":
        return False
    installed = version(host)
    if Version(installed).base_version in SpecifierSet(tested):
        return True
    forced = plugin_mode() == "on"
    if multiprocessing.parent_process() is None:
        outcome = (
            "K3_PLUGIN=on is set, so it runs all the same."
            if forced
            else f"It stays off. Install {host}{tested}, or set K3_PLUGIN=on to try it."
        )
        logger.warning("k3-plugin is not tested with %s %s. %s", host, installed, outcome)
    return forced
