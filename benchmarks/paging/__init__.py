"""Benchmarks of experts that come from disk. Each module is a command."""
