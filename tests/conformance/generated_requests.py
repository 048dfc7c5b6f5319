"""Draws requests, valid and not, from the OpenAPI description that a server gives of itself.

No value that is drawn names a machine or a file. A field that holds an address gets a `data:` URL.
"""

import copy
import json
import re
from typing import NamedTuple

from tests.conformance.routes import CLIENT_ROUTES, SESSION
from tests.hosts.process import run
from tests.pictures import content_part, encoded, noise

IMAGE_URL = content_part(encoded(noise((30, 30))))["image_url"]["url"]
URLS = [IMAGE_URL, IMAGE_URL, "data:image/png;base64,AAAA", "data:,"]
# The demo model's ids go up to 2303. 2048 is a marker, and 2303 is reserved.
INTEGERS = [0, 1, 1, 2, 2, 3, 7, -1, -5, 2048, 2303, 2304, 999_999, 2**31, 2**63, -(2**63), 2**70]
NUMBERS = [0.0, 1e-45, 1e-5, 0.3, 0.8, 1.0, 2.0, -1.5, 1e39, float("inf"), float("nan")]
TEXTS = [
    "",
    " ",
    "Hello there",
    "5",
    "(",
    "漢字 👩‍👧",
    "\0",
    "\ud800",
    "<|media_pad|>",
    "<|close|>",
]
WRONG_TYPES = [None, True, -1, 1.5, "two words", [], [None], [[]], {}, {"a": None}]

_SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
_MANY = {str(id_): 1 for id_ in range(1025)}
_HOLDS_ADDRESS = re.compile(r"urls?$|_host$|_ipc$|^(image|video|audio)(s|_data)?$")
# Values that mean something to a field whose type says little. They are drawn half of the time.
_MEANINGFUL = {
    r"(json_)?schema|parameters|input_schema|json|format": [_SCHEMA, json.dumps(_SCHEMA)],
    r"(stop_)?regex": ["[0-9]+", "a{0}"],
    r"ebnf|grammar": ['root ::= "yes" | "no"'],
    r"logit_bias": [{"5": 100}, {"5": -100, "6": 1e30}, {"2304": 1}, {"-1": 1}, {"x": 1}, _MANY],
    r".*token_ids(_logprob)?": [[5], [5, 6], list(range(128)), list(range(1025))],
    r"role": ["user", "assistant", "system", "tool"],
    r"chat_template_kwargs": [{"thinking": False}, {"thinking_effort": []}, {"tokenize": False}],
    r"session_params": [
        {"id": "not open"},
        {"id": SESSION},
        {"id": SESSION, "rid": []},
        {"id": SESSION, "rid": "unknown", "offset": -5, "replace": True},
    ],
}
# A mixture keeps its limit on length, and shares its id with no request that runs beside it.
_NOT_MIXED = re.compile(r"m(ax|in)_\w*tokens|sampling_params|options|parameters|rid|request_id")
# Valid, but too slow to answer: thousands of replies, or of alternatives for each token.
_COUNTS = re.compile(r"n|best_of|beam_width|.*logprobs(_num)?|m(ax|in)_\w*tokens|num_predict")

# SGLang's app describes `sampling_params` only as an object, so its class is asked.
SAMPLING_FIELDS = """
import json, msgspec
from sglang.srt.sampling.sampling_params import SamplingParams
fields = msgspec.structs.fields(SamplingParams)
schemas, classes = msgspec.json.schema_components([field.type for field in fields])
print(json.dumps([dict(zip([field.name for field in fields], schemas)), classes]))
"""


class Request(NamedTuple):
    route: str
    changes: dict  # the value to put at each path of the route's plain request


class Generator:
    def __init__(self, host, model, description):
        self.description = description
        self.plain = {route: {"model": model} | body for route, body in CLIENT_ROUTES[host].items()}
        self.fields = {}
        for route in self.plain:
            content = description["paths"][route]["post"].get("requestBody", {}).get("content", {})
            fields = self._fields(content.get("application/json", {}).get("schema", {}))
            self.fields[route] = {(name,): schema for name, schema in fields.items()}
        if host == "sglang":
            status, printed = run(host, "-c", SAMPLING_FIELDS, imported=True)
            assert status == 0, printed
            fields, classes = json.loads(re.search(r"^\[\{.*", printed, re.MULTILINE)[0])
            description["components"]["schemas"] |= classes
            self.fields["/generate"] |= {("sampling_params", k): v for k, v in fields.items()}

    def each_field(self, rng):
        """One request for each field of each route, with that field alone changed."""
        return [
            Request(route, {path: self._draw(path[-1], schema, rng)})
            for route, fields in self.fields.items()
            for path, schema in fields.items()
        ]

    def mixtures(self, accepted, count, rng):
        """Requests that each join several accepted changes."""
        usable = [r for r in accepted if not any(_NOT_MIXED.fullmatch(p[-1]) for p in r.changes)]
        for route, _ in rng.choices(usable, k=count):
            chosen = rng.choices(
                [r.changes for r in usable if r.route == route], k=rng.randint(2, 8)
            )
            changes = {path: value for change in chosen for path, value in change.items()}
            if ("stream",) in self.fields[route]:
                changes["stream",] = rng.random() < 0.3
            yield Request(route, changes)

    def body(self, request):
        body = copy.deepcopy(self.plain[request.route])
        for path, value in request.changes.items():
            (body[path[0]] if len(path) > 1 else body)[path[-1]] = value
        if request.route == "/abort_request" and body.get("rid") in TEXTS[1:]:
            body["rid"] += " alone"  # SGLang keeps the abort for a later request with that id
        return body

    def _resolve(self, schema):
        while "$ref" in schema:
            schema = self.description["components"]["schemas"][schema["$ref"].split("/")[-1]]
        return schema

    def _fields(self, schema):
        """The schema of each field of a request class, or of a union of them."""
        schema = self._resolve(schema)
        fields = dict(schema.get("properties", {}))
        for choice in schema.get("anyOf", ()):
            fields |= self._fields(choice)
        return fields

    def _draw(self, name, schema, rng, depth=0):
        """A value for a field. Most have the right type, and many lie at or past its edges."""
        choose, schema = rng.choice, self._resolve(schema)
        if rng.random() < (0.03 if depth else 0.12):
            value = choose(WRONG_TYPES)
            return choose(URLS) if isinstance(value, str) and _HOLDS_ADDRESS.search(name) else value
        for pattern, values in _MEANINGFUL.items():
            if re.fullmatch(pattern, name) and rng.random() < 0.5:
                return choose(values)
        while choices := schema.get("anyOf") or schema.get("oneOf"):
            schema = self._resolve(choose([c for c in choices if c != {"type": "null"}] or choices))
        if "const" in schema or "enum" in schema:
            return choose(schema.get("enum") or [schema["const"]])
        kind = schema.get("type") or choose(["integer", "string", "array", "object"])
        if kind == "array":
            count = choose([0, 1, 1, 2, 3]) if depth < 6 else 0
            return [
                self._draw(name, schema.get("items") or {}, rng, depth + 1) for _ in range(count)
            ]
        if kind == "object":
            return self._object(name, schema, rng, depth)
        return choose(
            {
                "null": [None],
                "boolean": [True, True, False],
                "integer": [n for n in INTEGERS if not (7 < n <= 2304 and _COUNTS.fullmatch(name))],
                "number": NUMBERS,
                "string": URLS if _HOLDS_ADDRESS.search(name) else TEXTS,
            }[kind]
        )

    def _object(self, name, schema, rng, depth):
        if "properties" not in schema:
            values = schema.get("additionalProperties")
            keys = rng.sample(["a", "5", "type"], rng.randint(0, 2) if depth < 6 else 0)
            values = values if isinstance(values, dict) else {}
            return {key: self._draw(name, values, rng, depth + 1) for key in keys}
        required = schema.get("required", ())
        return {
            key: self._draw(key, field, rng, depth + 1)
            for key, field in schema["properties"].items()
            if key in required or key == "type" or (depth < 5 and rng.random() < 0.25)
        }
