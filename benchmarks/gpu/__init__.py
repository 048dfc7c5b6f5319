"""Checks, times and tunes the Triton kernels on a GPU: `python -m benchmarks.gpu`."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "kernels"))  # so that a clone needs no install
