"""Kimi K3, independent of any host."""

from k3_plugin.errors import K3Error

__all__ = ["K3Error"]
