"""Moonshot's own files, which this project may not redistribute."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]


def reference_file(name):
    """A file of the folder that `K3_TEST_DATA` names. Without it, the test is skipped."""
    path = Path(os.environ.get("K3_TEST_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs {name}, which is not redistributable; see docs/testing.md")
    return path
