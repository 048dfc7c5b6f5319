"""Runs the model for the `k3` command: a layer at a time, or through a running server."""
