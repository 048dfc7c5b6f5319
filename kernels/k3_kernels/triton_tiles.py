"""Reads `triton_tiles.json`, the one table of tile sizes.

A row is a GPU architecture, and gives the sizes in which it differs from the row `default`, whose
tiles are small enough for any GPU. The row `fp32` overrides them all for fp32 activations, which
use no tensor cores. `python -m benchmarks.gpu --adopt REPORT` writes measured sizes into a row.
"""

import json
from collections.abc import Mapping
from pathlib import Path

TABLE = Path(__file__).with_suffix(".json")

# One launch's sizes. `per_thread` is how many elements a thread holds, and sets the count of warps.
Tiles = Mapping[str, int]
Row = Mapping[str, Tiles]


def read_rows(table: Path = TABLE) -> dict[str, Row]:
    return json.loads(table.read_text())


def merge(row: Row, changes: Row) -> Row:
    return {launch: {**tiles, **changes.get(launch, {})} for launch, tiles in row.items()}


def tiles_for(architecture: str) -> Row:
    rows = read_rows()
    return merge(rows["default"], rows.get(architecture, {}))


FP32_CHANGES = read_rows()["fp32"]
