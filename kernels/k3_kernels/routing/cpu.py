"""Routing is a few small torch ops beside the experts' weights, so the reference serves."""

from k3_kernels.routing.reference import route

__all__ = ["route"]
