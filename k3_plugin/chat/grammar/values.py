"""Writes the grammar of one value from its shapes, in xgrammar's formats for structural tags."""

import json
import re
from collections.abc import Sequence

from k3_plugin.chat.fields import Json
from k3_plugin.chat.grammar.shapes import Node, Shape, Shapes
from k3_plugin.chat.segments import CLOSE, END_OF_MESSAGE, OPEN, SEP

# To xgrammar a marker is also its spelling, so free text must rule that out.
_MARKERS = [OPEN, CLOSE, SEP, END_OF_MESSAGE]
# In JSON, each character of these costs xgrammar a pass over the vocabulary, for every value. A
# marker that ends the reply needs no rule there, as it is a stop token.
_MARKER_STARTS = [marker[:4] for marker in (OPEN, CLOSE, SEP)]
# xgrammar cannot compile a look-around, a word boundary, a Unicode class or a back-reference.
_UNSUPPORTED_PATTERN = re.compile(r"\(\?[=!<]|\\[bBpPk1-9]")
_ONE_CHARACTER = re.compile(r"(\[(?:\\.|[^\]\\])+\]|\\.|\.)([*+]?)", re.S)
# The formats that xgrammar knows, and that no marker can be part of.
_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_FORMATS |= {"uri", "uri-reference"}


def sequence(*elements: Json) -> Json:
    return {"type": "sequence", "elements": list(elements)}


def either(elements: Sequence[Json]) -> Json:
    return elements[0] if len(elements) == 1 else {"type": "or", "elements": list(elements)}


def literal(text: str) -> Json:
    return {"type": "const_string", "value": text}


def regex(pattern: str) -> Json:
    return {"type": "regex", "pattern": pattern}


def free_text(least: int = 0, most: int | None = None) -> Json:
    """Allows any text of that many characters, with no marker in it."""
    if not least:
        return {"type": "any_text", "excludes": _MARKERS, "max_chars": most}
    # A `<` is safe together with the character after it, so those two count as one.
    with_brackets, without = (regex(f"({unit}){{{least}}}") for unit in ("[^<]|<[^|<]", "[^<]"))
    if most is None:
        return sequence(with_brackets, free_text())
    starts = [(without, most - least), (with_brackets, most - 2 * least)]
    return either([sequence(start, free_text(0, rest)) for start, rest in starts if rest >= 0])


def raw_string(shape: Shape) -> Json:
    """Allows a string as an argument holds it, with no quotes or escapes."""
    if shape.values is not None:
        return either([literal(value) for value in shape.values])
    limits = _limits(shape)
    if "pattern" in limits:
        return regex(_ONE_CHARACTER.sub(_without_markers, limits["pattern"]))
    if limits.get("format") in _FORMATS:
        return _json_format({"type": "string", **limits}) | {"style": "kimi_k3_xml"}
    most = limits.get("maxLength")
    return free_text(int(limits.get("minLength", 0)), None if most is None else int(most))


def _without_markers(found: re.Match[str]) -> str:
    """Narrows a wildcard in a pattern, or it would take the marker that ends the string."""
    wildcard, repeat = found.groups()
    is_wildcard = wildcard.startswith((".", "[", r"\S", r"\W", r"\D"))
    if not (is_wildcard and re.fullmatch(f"{wildcard}+", "<|")):
        return found[0]

    def but(left_out: str) -> str:
        codes = [c for c in range(1, 128) if re.match(wildcard, chr(c)) and chr(c) not in left_out]
        others = "\x80-\U0010ffff" if re.match(wildcard, "漢") else ""
        return "[" + "".join(f"\\x{code:02x}" for code in codes) + others + "]"

    return f"({but('<')}|<+{but('<|')}){repeat}" if repeat else but("<")


def json_value(shapes: Sequence[Shape], finder: Shapes) -> Json:
    writer = _SchemaWriter(finder)
    return _json_format(writer.any_of(shapes) | {"$defs": writer.definitions})


def _json_format(schema: Json) -> Json:
    # xgrammar can limit a string's length, or what it holds, but not both.
    has_length = re.search(r'"m(in|ax)Length":', json.dumps(schema))
    return {
        "type": "json_schema",
        "json_schema": schema,
        "excludes": [] if has_length else _MARKER_STARTS,
    }


class _SchemaWriter:
    """Writes shapes as a schema again, with only `anyOf` and references to `$defs`."""

    def __init__(self, finder: Shapes) -> None:
        self.definitions: Json = {}
        self._finder = finder
        self._names: dict[frozenset, str] = {}

    def any_of(self, shapes: Sequence[Shape]) -> Json:
        schemas = [self._schema(shape) for shape in shapes]
        return schemas[0] if len(schemas) == 1 else {"anyOf": schemas}

    def _refer_to(self, nodes: list[Node]) -> Json | bool:
        if not (shapes := self._finder.of(nodes)):
            return False
        if (key := frozenset(node.key for node in nodes)) not in self._names:
            self._names[key] = name = f"s{len(self._names)}"
            self.definitions[name] = self.any_of(shapes)
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _schema(self, shape: Shape) -> Json:
        if shape.values is not None:
            return {"enum": list(shape.values)}
        schema = {"type": shape.type, **_limits(shape)}
        if shape.type == "array":
            *first, rest = items = [self._refer_to(nodes) for nodes in shape.items()]
            if False in items:
                first, rest = items[: items.index(False)], False
            schema |= {"prefixItems": first, "items": rest} if first else {"items": rest}
        elif shape.type == "object":
            properties = {key: self._refer_to(shape.schemas_of(key)) for key in shape.keys}
            schema["properties"] = {key: value for key, value in properties.items() if value}
            schema["required"] = list(dict.fromkeys(shape.required))
            others = shape.takes_other_keys() and self._refer_to(shape.schemas_of(None))
            schema["additionalProperties"] = others
        return schema


def _limits(shape: Shape) -> Json:
    limits = dict(shape.limits)
    if (pattern := limits.pop("pattern", None)) and not _UNSUPPORTED_PATTERN.search(pattern):
        # A schema's pattern may match anywhere in the string, but xgrammar's must match all of it.
        before = "" if pattern.startswith("^") else ".*"
        after = "" if pattern.endswith("$") else ".*"
        inner = re.sub(r"^\^|(?<!\\)\$$", "", pattern)
        limits["pattern"] = f"^{before}({inner}){after}$"
    return limits
