"""Whatever a client sends, it gets its answer or a 4xx, and the server goes on.

The routes come from each server's own OpenAPI description, and the fields from its own request
classes. So a field that a new host release adds is sent, and a new route fails a test here.
"""

import copy
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest

from demo import quiz
from tests.conformance.generated_requests import Generator
from tests.hosts.chat import user
from tests.hosts.process import run

HELLO = user("Hello")
# A raw prompt whose reply ends by itself, should a request lift the limit on its length.
PROMPT = (
    '<|open|>message role="user"<|sep|>Hello<|close|>message<|sep|><|end_of_msg|>'
    '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'
)
SCORE = {"query": "Hello", "items": [" there", " you"], "label_token_ids": [5, 6]}
YES_OR_NO = {"type": "noul", "instructions": "Is it a greeting?"}

# A request for each route that clients use. The sweep changes its fields.
BOTH = {
    "/v1/completions": {"prompt": PROMPT, "max_tokens": 2},
    "/v1/chat/completions": {"messages": HELLO, "max_tokens": 2},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 2},
    "/v1/responses/{response_id}/cancel": {},
    "/v1/messages": {"messages": HELLO, "max_tokens": 2},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/v1/systemone": {"state": "Hello", "questions": {"a": YES_OR_NO}},
    "/invocations": {"messages": HELLO, "max_tokens": 2},
}
CLIENT_ROUTES = {
    "vllm": BOTH
    | {
        "/v1/chat/completions/batch": {"messages": [HELLO, HELLO], "max_tokens": 2},
        "/v1/decisions": {
            "input": "Hello",
            "questions": [{"type": "predicate", "instructions": "Is it a greeting?"}],
        },
        "/generative_scoring": SCORE,
        "/tokenize": {"prompt": "Hello"},
        "/detokenize": {"tokens": [5, 6]},
        "/ping": {},
    },
    "sglang": BOTH
    | {
        "/generate": {"text": PROMPT, "sampling_params": {"max_new_tokens": 2}},
        "/vertex_generate": {
            "instances": [{"text": PROMPT}],
            "parameters": {"sampling_params": {"max_new_tokens": 2}},
        },
        "/api/chat": {"messages": HELLO, "options": {"num_predict": 2}},
        "/api/generate": {"prompt": PROMPT, "options": {"num_predict": 2}},
        "/api/show": {},
        "/v1/decisions": {
            "input": "Hello",
            "questions": [{"id": "a", "type": "yes_no", "question": "Is it a greeting?"}],
        },
        "/v1/score": SCORE,
        "/v1/tokenize": {"prompt": "Hello"},
        "/v1/detokenize": {"tokens": [5, 6]},
        "/parse_function_call": {"text": "Hello", "tool_call_parser": "kimi_k3"},
        "/separate_reasoning": {"text": "Hello", "reasoning_parser": "kimi_k3"},
        # K3 has no head for these.
        "/encode": {"text": "Hello"},
        "/classify": {"text": "Hello"},
        "/v1/classify": {"input": "Hello"},
        "/v1/embeddings": {"input": "Hello"},
        "/v2/embed": {"texts": ["Hello"], "input_type": "search_query"},
        "/v1/rerank": {"query": "Hello", "documents": ["Hi"]},
        "/v1/audio/transcriptions": {},
    },
}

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
    body: dict


class Sweep:
    """Makes requests for one server. `fields` gives each route's fields, by their path."""

    def __init__(self, host, name, description):
        self.description = description
        self.bases = {route: {"model": name} | body for route, body in CLIENT_ROUTES[host].items()}
        self.fields = {route: self._fields(route) for route in self.bases}
        if host == "sglang":
            status, printed = run(host, "-c", SAMPLING_FIELDS, imported=True)
            assert status == 0, printed
            fields, classes = json.loads(re.search(r"^\[\{.*", printed, re.MULTILINE)[0])
            description["components"]["schemas"] |= classes
            self.fields["/generate"] |= {("sampling_params", k): v for k, v in fields.items()}

    def _fields(self, route):
        content = self.description["paths"][route]["post"].get("requestBody", {}).get("content", {})
        schema = content.get("application/json", {}).get("schema", {})
        fields = Generator(self.description, None).fields(schema)
        return {(name,): field for name, field in fields.items()}

    def changed(self, route, paths, rng):
        body, generator = copy.deepcopy(self.bases[route]), Generator(self.description, rng)
        for path in sorted(paths, key=len, reverse=True):
            owner = body[path[0]] if len(path) > 1 else body
            owner[path[-1]] = generator.draw(path[-1], self.fields[route][path])
        return Request(route, body)

    def each_field(self, rng):
        return [
            self.changed(route, [path], rng) for route in self.fields for path in self.fields[route]
        ]

    def mixtures(self, count, rng, usable):
        """Requests that change several fields at once. `usable` holds single changes that worked."""
