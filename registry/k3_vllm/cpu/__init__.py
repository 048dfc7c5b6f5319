"""Runs the official vLLM wheel, which is built for CUDA, on a machine with no GPU."""
