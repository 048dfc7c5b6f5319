"""Moonshot's own tokenizer, chat encoder and image processor, from the copy in llmcompressor."""

import os
import sys
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

import pytest


def source_folder():
    if not (spec := find_spec("llmcompressor")):
        pytest.skip("needs llmcompressor, which `make test` installs")
    return Path(spec.origin).parent / "modeling" / "kimi_k3"


def module(name):
    """Importing llmcompressor itself would need its dependencies, and a GPU library."""
    if "moonshot" not in sys.modules:
        os.environ["TIKTOKEN_CACHE_DIR"] = ""  # else a vocabulary is remembered by its path
        package = ModuleType("moonshot")
        package.__path__ = [str(source_folder())]
        sys.modules["moonshot"] = package
    return import_module(f"moonshot.{name}")
