"""Builds a self-contained web page. Every string is escaped unless `tag` made it."""

import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_SHADES = 20
_LABELLED_COLUMNS = 16  # a wider map has small cells, with their values in tooltips

_STYLE = """
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; margin: 24px 32px }
h1 { font-size: 22px; margin: 0 0 8px } h2 { font-size: 16px; margin: 0 }
p { color: #566172; margin: 4px 0 10px; max-width: 46em }
main { display: flex; flex-wrap: wrap; gap: 24px 48px; margin-top: 20px }
.stack { display: flex; flex-direction: column; gap: 20px; max-width: 100% }
section { max-width: 100%; min-width: min(100%, 400px); overflow-x: auto }
section p { width: 0; min-width: min(100%, 46em) }
table { border-spacing: 2px; font-size: 12px; font-variant-numeric: tabular-nums }
th { font-weight: 400; color: #566172; padding: 0 6px; white-space: nowrap }
tbody th { text-align: right }
td { text-align: center; min-width: 34px; padding: 3px 5px; border-radius: 2px }
.fine { border-spacing: 0; font-size: 10px; line-height: 1.1 }
.fine td { min-width: var(--cell); padding: 0; border-radius: 0 }
.fine thead th { text-align: left; padding: 0 }
.text { white-space: pre-wrap; overflow-wrap: anywhere; font-family: ui-monospace, monospace;
  font-size: 13px; max-height: 12em; overflow-y: auto }
.text span:nth-child(odd) { background: #e8eef7 }
""" + "".join(
    f".s{n} {{ background: hsl(214 72% {96 - 66 * n // _SHADES}%)"
    f"{'; color: #fff' if n > 0.6 * _SHADES else ''} }}\n"
    for n in range(_SHADES + 1)
)


class Html(str):
    pass


class Cell(NamedTuple):
    shade: float  # from 0 to 1
    text: str
    more: str = ""


def tag(name: str, *children: str, **attributes: object) -> Html:
    """A trailing underscore is dropped from an attribute's name, as in `class_`."""
    listed = "".join(f' {k.rstrip("_")}="{html.escape(str(v))}"' for k, v in attributes.items())
    inner = "".join(child if isinstance(child, Html) else html.escape(child) for child in children)
    return Html(f"<{name}{listed}>{inner}</{name}>")


def page(title: str, opening: Iterable[Html], sections: Iterable[Html]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        + tag("title", title)
        + tag("style", Html(_STYLE))
        + tag("body", tag("h1", title), *opening, tag("main", *sections))
        + "</html>\n"
    )


def section(title: str, explanation: str, body: Html) -> Html:
    return tag("section", tag("h2", title), tag("p", explanation), body)


def heat_map(
    corner: str, columns: Sequence[str], rows: Iterable[tuple[str, Sequence[Cell | None]]]
) -> Html:
    fine = len(columns) > _LABELLED_COLUMNS
    stride = 1 if not fine else 8 if len(columns) <= 128 else 64

    def cell(column: str, value: Cell | None) -> Html:
        if value is None:
            return tag("td")
        shade = round(min(max(value.shade, 0), 1) * _SHADES)
        tooltip = f"{column}: {value.text}{value.more}"
        return tag("td", "" if fine else value.text, class_=f"s{shade}", title=tooltip)

    heads = (tag("th", column, colspan=stride) for column in columns[::stride])
    body = (tag("tr", tag("th", label), *map(cell, columns, cells)) for label, cells in rows)
    return tag(
        "table",
        tag("thead", tag("tr", tag("th", corner), *heads)),
        tag("tbody", *body),
        class_="fine" if fine else "",
        style=f"--cell: {min(max(960 // max(len(columns), 1), 2), 12)}px",
    )
