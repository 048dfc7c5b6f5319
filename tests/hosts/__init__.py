"""Starts real hosts, each in its own environment and process, behind one interface.

A module `<host>_host.py` supplies what differs: a `Driver` around the host's offline engine, which
runs in the child, and an `Api` for its HTTP server. It imports its host only inside functions.
"""
