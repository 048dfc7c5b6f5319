"""Reduces a JSON Schema to *shapes*: plain alternatives that refer to and combine nothing.

An argument's tag states its type, so the types that a schema allows must be known before the
value. And xgrammar follows only simple references, and ignores most combinations.

Where a rule cannot be put into shapes, they allow too much. `docs/chat.md` lists those rules.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, NamedTuple

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

from k3_plugin.chat.arguments import json_type
from k3_plugin.errors import RequestError

MAX_STEPS = 50_000

# For each bound: the type that it limits, and the bound that its failures meet.
_BOUNDS = {
    "minimum": ("number", "exclusiveMaximum", 0),
    "maximum": ("number", "exclusiveMinimum", 0),
    "exclusiveMinimum": ("number", "maximum", 0),
    "exclusiveMaximum": ("number", "minimum", 0),
    "minLength": ("string", "maxLength", -1),
    "maxLength": ("string", "minLength", 1),
    "minItems": ("array", "maxItems", -1),
    "maxItems": ("array", "minItems", 1),
    "minProperties": ("object", "maxProperties", -1),
    "maxProperties": ("object", "minProperties", 1),
}
# These cannot be joined, so the first of each holds.
_SINGLE_RULES = {"pattern": "string", "format": "string", "multipleOf": "number"}
_ABOUT_MEMBERS = {
    "object": {"properties", "required", "additionalProperties", "patternProperties"},
    "array": {"items", "prefixItems"},
}
_NOT_NEGATED = {*_SINGLE_RULES, "items", "prefixItems", "additionalProperties", "if", "oneOf"}
_NOT_NEGATED |= {"dependentRequired", "dependentSchemas", "dependencies"}
_IGNORED = {"contains", "uniqueItems", "patternProperties", "propertyNames"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")


class Node(NamedTuple):
    """A schema inside the whole, or with `negated` its opposite."""

    schema: Any
    resolver: Any = None
    negated: bool = False
    definitions: Any = None  # a resolver for the nearest schema around it that has `$defs`

    @property
    def key(self) -> tuple[int, bool]:
        return id(self.schema), self.negated

    def __invert__(self) -> "Node":
        return self._replace(negated=not self.negated)

    def child(self, schema: Any) -> "Node":
        if not isinstance(schema, dict):
            return Node(schema is not False)
        resource = DRAFT202012.create_resource(schema)
        resolver = self.resolver.in_subresource(resource) if "$id" in schema else self.resolver
        has_definitions = "$defs" in schema or "definitions" in schema
        nearest = Registry().resolver_with_root(resource) if has_definitions else self.definitions
        return Node(schema, resolver, definitions=nearest)

    def children(self, keyword: str) -> list["Node"]:
        return [self.child(schema) for schema in self.schema.get(keyword, ())]

    def demands(self) -> Iterator["Node"]:
        """Yields the other schemas that a value must meet too."""
        for reference in filter(None, map(self.schema.get, _REFERENCES)):
            yield self._follow(reference)
        yield from self.children("allOf")
        if "not" in self.schema:
            yield ~self.child(self.schema["not"])

    def _follow(self, reference: str) -> "Node":
        # A schema that was pasted into another still takes `#` to mean itself.
        for resolver in filter(None, (self.resolver, self.definitions)):
            try:
                found = resolver.lookup(reference)
            except Unresolvable:
                continue
            return Node(found.contents, found.resolver, definitions=self.definitions)
        raise RequestError(f"A schema refers to {reference!r}, which is not inside it.")


@dataclass(frozen=True)
class Shape:
    """Values of one type."""

    type: str
    values: tuple[Any, ...] | None = None  # all of them, if they can be listed
    limits: Mapping[str, Any] = field(default_factory=dict)
    required: tuple[str, ...] = ()
    sources: tuple[Node, ...] = ()  # the schemas that describe its properties or items
    demands: tuple[tuple[str, Node], ...] = ()  # further schemas, each for one property
    is_named: bool = False  # whether any schema speaks of this type

    @property
    def family(self) -> str:
        return "number" if self.type == "integer" else self.type

    @property
    def keys(self) -> list[str]:
        declared = (key for node in self.sources for key in node.schema.get("properties", ()))
        return list(dict.fromkeys([*declared, *self.required]))

    def schemas_of(self, key: str | None) -> list[Node]:
        """Gives the schemas of one property. None stands for any that is not declared."""
        nodes = [node for name, node in self.demands if name == key]
        for source in self.sources:
            if key in source.schema.get("properties", ()):
                nodes.append(source.child(source.schema["properties"][key]))
            elif "additionalProperties" in source.schema and not source.schema.get(
                "patternProperties"
            ):
                nodes.append(source.child(source.schema["additionalProperties"]))
        return nodes

    def takes_other_keys(self) -> bool:
        """An object that declares properties has no others, unless it says so."""
        schemas = [source.schema for source in self.sources]
        says_so = any("additionalProperties" in s or "patternProperties" in s for s in schemas)
        is_closed = any(
            "properties" in s or s.get("unevaluatedProperties") is False for s in schemas
        )
        return not self.demands and (says_so or not is_closed)

    def items(self) -> list[list[Node]]:
        """Gives the schemas of each of the first items, and then of all the rest."""
        rows = [_item_schemas(source) for source in self.sources]
        count = max(map(len, rows), default=1)
        return [[row[min(at, len(row) - 1)] for row in rows] for at in range(count)]


_ANYTHING = (
    *(Shape(name) for name in ("string", "number", "array", "object")),
    Shape("boolean", (True, False)),
    Shape("null", (None,)),
)


class Shapes:
    """Finds shapes for the schemas of one request, within a limit on the work."""

    def __init__(self) -> None:
        self.ignores_a_rule = False
        self._steps = 0
        self._found: dict[frozenset, list[Shape]] = {}

    @staticmethod
    def root(schema: dict[str, Any]) -> Node:
        """An empty registry fetches nothing, so no reference leads out of the request."""
        resource = Resource.from_contents(schema, default_specification=DRAFT202012)
        return Node(schema, Registry().resolver_with_root(resource))

    def of(self, nodes: Iterable[Node]) -> list[Shape]:
        """Gives the shapes of the values that meet all of the schemas."""
        nodes = sorted(nodes, key=lambda node: node.negated)  # only listed values can be ruled out
        if (key := frozenset(node.key for node in nodes)) not in self._found:
            self._found[key] = list(_ANYTHING)  # for a property that leads back here
            shapes = self._possible(self._narrow_by_all(_ANYTHING, nodes, ()))
            self._found[key] = [shape for shape in shapes if shape.is_named] or shapes
        return self._found[key]

    def _possible(self, shapes: Iterable[Shape]) -> list[Shape]:
        return [s for s in shapes if all(self.of(s.schemas_of(key)) for key in s.required)]

    def _narrow_by_all(
        self, shapes: Iterable[Shape], nodes: Iterable[Node], path: tuple
    ) -> list[Shape]:
        return reduce(lambda left, node: self._narrow(left, node, path), nodes, list(shapes))

    def _narrow(self, shapes: list[Shape], node: Node, path: tuple) -> list[Shape]:
        """Keeps what meets one schema. `path` has the schemas around it, for the same value."""
        self._steps += len(shapes)
        if self._steps > MAX_STEPS:
            raise RequestError("The schemas combine in too many ways. Simplify them.")
        if not isinstance(node.schema, dict):
            return shapes if (node.schema is not False) != node.negated else []
        if not shapes or node.key in path:
            return []
        path = (*path, node.key)
        if node.negated:
            return [way for shape in shapes for way in self._failures(shape, ~node, path)]

        self.ignores_a_rule |= any(map(node.schema.get, _IGNORED))
        shapes = [met for shape in shapes if (met := _meet(shape, node))]
        shapes = self._narrow_by_all(shapes, node.demands(), path)
        for ways in _alternatives(node):
            shapes = [shape for way in ways for shape in self._narrow_by_all(shapes, way, path)]
        for key, demand in _dependencies(node):
            present = [
                replace(s, required=(*s.required, key)) for s in shapes if s.type == "object"
            ]
            if isinstance(demand, list):
                present = [replace(s, required=(*s.required, *demand)) for s in present]
            else:
                present = self._narrow(present, node.child(demand), path)
            shapes = [*(_with(s, key, Node(False)) for s in shapes), *present]
        return shapes

    def _failures(self, shape: Shape, node: Node, path: tuple) -> list[Shape]:
        """Gives the values of a shape that fail a schema."""

        def overlaps(part: Shape) -> bool:
            return bool(self._possible(self._narrow([part], node, path)))

        if not overlaps(shape):
            return [shape]
        if shape.values is not None and shape.type not in _ABOUT_MEMBERS:
            values = tuple(v for v in shape.values if not overlaps(replace(shape, values=(v,))))
            return [replace(shape, values=values)] if values else []
        schema = node.schema
        is_partly_integer = shape.type == "number" and "number" not in _type_names(schema)
        if is_partly_integer or schema.keys() & {"enum", "const", *_NOT_NEGATED, *_IGNORED}:
            return [shape]

        ways = [way for demand in node.demands() for way in self._narrow([shape], ~demand, path)]
        if branches := node.children("anyOf"):
            ways += self._narrow_by_all([shape], [~branch for branch in branches], path)
        for name, (family, opposite, step) in _BOUNDS.items():
            if name in schema and family == shape.family:
                ways += filter(None, [_meet(shape, Node({opposite: schema[name] + step}))])
        if shape.type == "object":
            ways += [_with(shape, key, Node(False)) for key in schema.get("required", ())]
            for key, demand in schema.get("properties", {}).items():
                present = replace(shape, required=(*shape.required, key))
                ways.append(_with(present, key, ~node.child(demand)))
        return self._possible(ways)


def _alternatives(node: Node) -> Iterator[list[list[Node]]]:
    """Yields each choice that a schema offers, as the schemas to meet for each of its ways."""
    schema = node.schema
    if "anyOf" in schema:
        yield [[branch] for branch in node.children("anyOf")]
    if branches := node.children("oneOf"):
        yield [[one, *(~other for other in branches if other is not one)] for one in branches]
    if "if" in schema:
        test, then, otherwise = (node.child(schema.get(name)) for name in ("if", "then", "else"))
        yield [[test, then], [~test, otherwise]]


def _dependencies(node: Node) -> Iterator[tuple[str, Any]]:
    for keyword in ("dependentRequired", "dependentSchemas", "dependencies"):
        yield from node.schema.get(keyword, {}).items()


def _with(shape: Shape, key: str, demand: Node) -> Shape:
    is_object = shape.type == "object"
    return replace(shape, demands=(*shape.demands, (key, demand))) if is_object else shape


def _type_names(schema: Mapping[str, Any]) -> list[str]:
    names = schema.get("type")
    names = [name for name in (names if isinstance(names, list) else [names]) if name in _TYPES]
    return [*names, "null"] if names and schema.get("nullable") else names or list(_TYPES)


def _meet(shape: Shape, node: Node) -> Shape | None:
    """Applies the keywords of a schema that involve no other schema for the same value."""
    schema, family = node.schema, shape.family
    names = _type_names(schema)
    kind = "integer" if family == "number" and "number" not in names else shape.type
    if kind not in names and family not in names:
        return None

    limits = {
        name: schema[name] for name, of in _SINGLE_RULES.items() if of == family and name in schema
    }
    limits |= shape.limits
    for name, bound in _bounds(schema, family):
        limits[name] = (max if "min" in name.lower() else min)(bound, limits.get(name, bound))
    values = shape.values
    for listed in (schema.get("enum"), [schema["const"]] if "const" in schema else None):
        if listed is not None:
            listed = [value for value in listed if json_type(value) == family]
            values = tuple(listed if values is None else filter(listed.__contains__, values))
    if values is not None:
        values = tuple(value for value in values if _is_within(value, kind, limits))
    if values == () or _contradict(limits.items()):
        return None

    describes = bool(schema.keys() & _ABOUT_MEMBERS.get(kind, ()))
    required = schema.get("required") if kind == "object" else None
    return Shape(
        kind,
        values,
        limits,
        (*shape.required, *required) if isinstance(required, list) else shape.required,
        (*shape.sources, node) if describes else shape.sources,
        shape.demands,
        shape.is_named or describes or bool(limits or schema.keys() & {"type", "enum", "const"}),
    )


def _bounds(schema: Mapping[str, Any], family: str) -> Iterator[tuple[str, Any]]:
    for name, (limited, _, _) in _BOUNDS.items():
        if limited == family and (bound := schema.get(name)) is not None:
            if bound is True:  # draft 4 says only that the other bound is exclusive
                yield name, schema[name.removeprefix("exclusive").lower()]
            elif bound is not False:
                yield name, bound


def _is_within(value: Any, kind: str, limits: Mapping[str, Any]) -> bool:
    size = len(value) if isinstance(value, str | list | dict) else value
    is_fraction = kind == "integer" and value % 1
    return not (is_fraction or _contradict([*limits.items(), ("minimum", size), ("maximum", size)]))


def _contradict(limits: Iterable[tuple[str, Any]]) -> bool:
    bounds = [(name, bound) for name, bound in limits if name in _BOUNDS and bound is not None]
    return any(
        low > high or (low == high and "exclusive" in below + above)
        for below, low in bounds
        for above, high in bounds
        if "min" in below.lower() and "max" in above.lower()
    )


def _item_schemas(node: Node) -> list[Node]:
    schema = node.schema
    first, rest = schema.get("prefixItems", ()), schema.get("items")
    if isinstance(rest, list):  # as drafts before 2020 write it
        first, rest = rest, schema.get("additionalItems")
    return [node.child(item) for item in (*first, rest)]
