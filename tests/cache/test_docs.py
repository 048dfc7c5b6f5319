"""The manual's lists agree with the code."""

import re

import pytest

from k3_plugin.cache.faults import Fault, Miss, Source, TierLabel
from k3_plugin.cache.prometheus import METRICS
from tests.reference_data import ROOT

SERIES = [f"k3_cache_{name}{'' if name == 'seconds' else '_total'}" for name in METRICS]


@pytest.mark.parametrize(
    ("heading", "names"),
    [("Fault", Fault), ("Miss", Miss), ("Tier", TierLabel), ("Source", Source), ("Metric", SERIES)],
)
def test_a_table_lists_every_name_and_no_other(heading, names):
    manual = (ROOT / "docs" / "cache.md").read_text(encoding="utf-8")
    (table,) = (block for block in manual.split("\n\n") if block.startswith(f"| {heading} |"))
    assert sorted(re.findall(r"^\| `(\w+)` \|", table, re.MULTILINE)) == sorted(names)
