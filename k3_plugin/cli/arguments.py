"""Defines the arguments that subcommands share. Each is checked before any long work starts."""

import argparse
import math
import os
import re
from pathlib import Path


def count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,12}", text) or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0, such as 8")
    return int(text)


def amount(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 0.5")
    return value


def output_file(text: str) -> Path:
    path = Path(text)
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a writable folder")
    return path


def add_server_arguments(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--url", required=required, help="a running server. Its key, if any, goes in K3_API_KEY"
    )
    parser.add_argument("--served-model-name", metavar="NAME", help="where it has several models")


def add_deterministic_argument(parser: argparse.ArgumentParser) -> None:
    """Adds a flag for the mode that vLLM turns on with a variable, and SGLang with a flag."""
    parser.add_argument(
        "--deterministic",
        action="store_true",
        default=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
        help="use the deterministic mode (default: on with VLLM_BATCH_INVARIANT=1)",
    )
