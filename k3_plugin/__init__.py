"""Kimi K3, independent of any host."""
