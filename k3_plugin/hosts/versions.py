"""Keeps the plugin out of a host that it is not known to work with."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import version
from logging import Logger

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from k3_plugin.errors import K3Error
from k3_plugin.hosts.trials import has_passed
from k3_plugin.serving.settings import plugin_mode


def is_tested(installed: str, tested: str) -> bool:
    """Says whether a version is a release in the tested range. A development build never is."""
    return not Version(installed).is_prerelease and installed in SpecifierSet(tested)


@cache
def may_extend(package: str, tested: str, logger: Logger) -> bool:
    """Says whether the plugin turns on. It never raises, as a host would swallow the error."""
    if plugin_mode() == "off":
        return False
    installed = version(package)
    if is_tested(installed, tested) or has_passed(package, installed):
        return True
    forced = plugin_mode() == "on"
    if multiprocessing.parent_process() is None:
        outcome = (
            "K3_PLUGIN=on is set, so it runs all the same."
            if forced
            else f"It stays off. Run `k3 doctor` to try this version, or install {package}{tested}."
        )
        logger.warning("k3-plugin is not tested with %s %s. %s", package, installed, outcome)
    return forced


def finds_platform(detect: Callable[[], str | None]) -> bool:
    """Runs one of a host's platform detectors. Both hosts take a failure to mean "not here"."""
    with suppress(Exception):
        return detect() is not None
    return False


@contextmanager
def attaching(host: str, logger: Logger) -> Iterator[None]:
    """Logs a failure to attach to a host, which must go on serving other models.

    With `K3_PLUGIN=on` it ends the process. SGLang would swallow any ordinary exception.
    """
    try:
        yield
    except K3Error:  # a bad setting
        raise
    except Exception as error:
        problem = f"k3-plugin could not extend {host}: {error!r}."
        if plugin_mode() == "on":
            raise SystemExit(f"{problem} Unset K3_PLUGIN to start without it.") from error
        logger.error("%s It stays off, and so does its cache. Run `k3 doctor`.", problem)
