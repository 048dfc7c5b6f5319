"""Checks that a checkpoint, this device's kernels and a running server give the right numbers."""
