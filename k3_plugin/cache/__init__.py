"""Keeps K3's prefix cache in RAM, on disk and on a shared server. `api.py` is the way in.

docs/cache.md describes its use, and docs/cache-format.md what it stores. This file imports
nothing, so that the `k3` command can read the settings without loading torch.
"""
