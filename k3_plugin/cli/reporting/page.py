"""Draws heat maps on a self-contained web page, from the template `page.html`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined


class Cell(NamedTuple):
    shade: float  # from 0 to 1
    text: str
    tooltip_suffix: str = ""


class HeatMap(NamedTuple):
    title: str
    explanation: str
    columns: Sequence[object]
    rows: Mapping[str, Sequence[Cell | None]]  # by label
    corner: str = ""


def render_page(
    title: str, remarks: Sequence[str], stacks: Sequence[Sequence[HeatMap]], **extras: object
) -> str:
    """Sets the stacks of heat maps side by side. The extras are `prompt` and `misses`."""
    loader = PackageLoader(__package__, ".")
    templates = Environment(loader=loader, autoescape=True, undefined=StrictUndefined)
    page = templates.get_template("page.html")
    return page.render(title=title, remarks=remarks, stacks=stacks, **extras)
