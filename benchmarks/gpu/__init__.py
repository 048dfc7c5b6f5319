"""Times each Triton op beside other projects' kernels, its *peers*: `python -m benchmarks.gpu`."""
