"""Draws heat maps on a self-contained web page, from the template `page.html`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader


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


def render_page(title: str, **parts: object) -> bytes:
    """Fills in the template: `remarks`, side-by-side `stacks` of heat maps, `prompt`, `misses`."""
    templates = Environment(loader=PackageLoader(__package__, "."), autoescape=True)
    return templates.get_template("page.html").render(parts, title=title).encode(errors="replace")
