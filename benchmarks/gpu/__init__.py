"""Each Triton op beside its peers: `python -m benchmarks.gpu`."""
