"""The grammar of a strict tool against the `jsonschema` package, on the real xgrammar."""

import json
import random
from itertools import product

import pytest
import xgrammar
from jsonschema.validators import Draft202012Validator, validator_for

from demo import MODEL
from k3_plugin.chat.apis import completions
from k3_plugin.chat.grammar import reply_grammar
from k3_plugin.chat.replies import read_reply
from k3_plugin.chat.request import ChatSettings
from k3_plugin.chat.tokenizer import K3Tokenizer
from k3_plugin.errors import RequestError
from tests.hosts.chat import user

TOKENIZER = K3Tokenizer(MODEL)
VOCABULARY = TOKENIZER.vocabulary
COMPILER = xgrammar.GrammarCompiler(
    xgrammar.TokenizerInfo.from_huggingface(TOKENIZER), max_threads=1
)

COLOUR, SMALL = {"enum": ["red", "blue"]}, {"type": "integer", "minimum": 1, "maximum": 3}
CAT = {"type": "object", "properties": {"kind": {"const": "cat"}, "n": SMALL}, "required": ["kind"]}
DOG = {"type": "object", "properties": {"kind": {"const": "dog"}}, "required": ["kind"]}
VALUES = [
    *("red", "blue", "green", "", "a<b", "x<ab>", "https://x", "2026-01-31", 'q"\n'),
    *(0, 1, 3, 7, -2, 2.5, True, False, None),
    *([], [1], [1, 3], ["red"], ["red", 2], ["red", 7], [[1]], [[], [[]]]),
    *({"kind": "cat"}, {"kind": "cat", "n": 2}, {"kind": "cat", "n": 9}, {"kind": "dog"}, {}),
]


def holding(schema, **definitions):
    properties = {"properties": {"x": schema}, "required": ["x"], "additionalProperties": False}
    return {"type": "object", **properties, **definitions}


ONE_ARGUMENT = {
    "$ref": holding({"$ref": "#/$defs/c"}, **{"$defs": {"c": COLOUR}}),
    "definitions": holding({"$ref": "#/definitions/c"}, definitions={"c": SMALL}),
    "a chain of $ref": holding(
        {"$ref": "#/$defs/a"}, **{"$defs": {"a": {"$ref": "#/$defs/b"}, "b": CAT}}
    ),
    "an escaped pointer": holding({"$ref": "#/$defs/a~1b%20c"}, **{"$defs": {"a/b c": COLOUR}}),
    "a pointer into a list": holding(
        {"$ref": "#/$defs/a/anyOf/1"}, **{"$defs": {"a": {"anyOf": [SMALL, COLOUR]}}}
    ),
    "$anchor": holding({"$ref": "#c"}, **{"$defs": {"a": {"$anchor": "c", **COLOUR}}}),
    "$id": holding({"$ref": "urn:c"}, **{"$defs": {"a": {"$id": "urn:c", **SMALL}}}),
    "$dynamicRef": holding(
        {"$dynamicRef": "#c"}, **{"$defs": {"a": {"$dynamicAnchor": "c", **COLOUR}}}
    ),
    "beside a $ref": holding({"$ref": "#/$defs/a", "maximum": 2}, **{"$defs": {"a": SMALL}}),
    "recursion": holding(
        {"$ref": "#/$defs/a"}, **{"$defs": {"a": {"type": "array", "items": {"$ref": "#/$defs/a"}}}}
    ),
    "$ref at the top": {"$ref": "#/$defs/a", "$defs": {"a": holding(COLOUR)}},
    "allOf at the top": {"allOf": [holding({"type": "string"}), holding({"maxLength": 3})]},
    "allOf": holding(
        {"allOf": [{"type": "number", "minimum": 1}, {"type": "integer"}, {"maximum": 5}]}
    ),
    "allOf of objects": holding({"allOf": [CAT, {"required": ["n"]}]}),
    "anyOf": holding({"anyOf": [COLOUR, SMALL, {"type": "null"}]}),
    "beside an anyOf": holding({"type": "integer", "anyOf": [{"maximum": 0}, {"minimum": 7}]}),
    "oneOf": holding({"oneOf": [CAT, DOG]}),
    "oneOf that overlaps": holding({"oneOf": [SMALL, {"type": "integer", "minimum": 3}]}),
    "not": holding({**COLOUR, "not": {"const": "red"}}),
    "not a type": holding({"type": ["boolean", "null", "integer"], "not": {"type": "null"}}),
    "if": holding(
        {"type": "integer", "if": {"minimum": 2}, "then": {"const": 7}, "else": {"minimum": 1}}
    ),
    "a list of types": holding({"type": ["string", "null"], "maxLength": 3}),
    "an enum of several types": holding({"enum": ["red", 1, None, [1], False]}),
    "a tuple": holding(
        {"type": "array", "prefixItems": [COLOUR, SMALL], "items": False, "minItems": 2}
    ),
    "a tuple of draft 7": holding(
        {"type": "array", "items": [COLOUR], "additionalItems": SMALL, "minItems": 1},
        **{"$schema": "http://json-schema.org/draft-07/schema#"},
    ),
    "lengths": holding({"type": "string", "minLength": 1, "maxLength": 4}),
    "a pattern": holding({"type": "string", "pattern": "^https://"}),
    "a pattern that may match anywhere": holding({"type": "string", "pattern": "ee|b>"}),
    "a pattern with classes": holding({"type": "string", "pattern": r"^[^rq]\S+$"}),
    "anything": holding({}),
}
A, B = {"a": COLOUR}, {"b": SMALL}
TWO_ARGUMENTS = {
    "optional": {"properties": A | B},
    "one required": {"properties": A | B, "required": ["b"]},
    "one or the other": {"properties": A | B, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
    "dependentRequired": {"properties": A | B, "dependentRequired": {"a": ["b"]}},
    "dependentSchemas": {
        "properties": A | B,
        "dependentSchemas": {"a": {"properties": {"b": {"const": 1}}}},
    },
    "if": {
        "properties": A | B,
        "if": {"properties": {"a": {"const": "red"}}, "required": ["a"]},
        "then": {"required": ["b"]},
    },
    "a sibling's schema": {"properties": A | {"b": {"$ref": "#/properties/a"}}},
    "additionalProperties": {"properties": A, "additionalProperties": SMALL},
}


def request(parameters, **fields):
    function = {"name": "f", "parameters": parameters, "strict": True}
    tools = [{"type": "function", "function": function}]
    return {"messages": user("Hi"), "tools": tools, "tool_choice": "required"} | fields


def compiled(body, **options):
    chat = completions.read(body, ChatSettings())
    grammar = reply_grammar(chat, VOCABULARY, with_thought=True, **options)
    return COMPILER.compile_structural_tag(json.dumps(grammar))


def accepts(grammar, text="", arguments=None):
    """Whether the model may write the reply as the encoder does."""
    calls = [] if arguments is None else [{"name": "f", "arguments": arguments}]
    reply = {"role": "assistant", "reasoning": "Hm", "content": text, "tool_calls": calls}
    options = {"tokenize": True, "add_generation_prompt": False}
    ids = TOKENIZER.apply_chat_template([reply], **options)
    start = len(TOKENIZER.apply_chat_template([], tokenize=True))
    matcher = xgrammar.GrammarMatcher(grammar)
    return all(map(matcher.accept_token, ids[start:]))


def is_valid(schema, value):
    return validator_for(schema, Draft202012Validator)(schema).is_valid(value)


@pytest.mark.parametrize("name", ONE_ARGUMENT)
def test_a_value_is_allowed_just_if_it_meets_the_schema(name):
    schema = ONE_ARGUMENT[name]
    grammar = compiled(request(schema))
    valid = [value for value in VALUES if is_valid(schema, {"x": value})]
    assert valid
    assert [value for value in VALUES if accepts(grammar, arguments={"x": value})] == valid
    assert not accepts(grammar, arguments={})


@pytest.mark.parametrize("name", TWO_ARGUMENTS)
def test_arguments_are_allowed_just_if_they_meet_the_schema_together(name):
    schema = TWO_ARGUMENTS[name]
    grammar = compiled(request(schema))
    for a, b in product([None, "red", "blue", 1], [None, 1, 3, 7, "red"]):
        arguments = {key: value for key, value in {"a": a, "b": b}.items() if value}
        assert accepts(grammar, arguments=arguments) == is_valid(schema, arguments), arguments


def test_an_optional_argument_may_come_before_or_after_a_required_one():
    grammar = compiled(request(TWO_ARGUMENTS["one required"]))
    assert accepts(grammar, arguments={"b": 1, "a": "red"})


@pytest.mark.parametrize("name", ["oneOf", "a tuple", "allOf", "lengths", "if"])
def test_a_model_that_writes_at_random_meets_the_schema(name):
    """It prefers markers, so that it ends each text soon, and tries to break out of each value."""
    schema, rng = ONE_ARGUMENT[name], random.Random(0)
    grammar = compiled(request(schema, parallel_tool_calls=False))
    mask = xgrammar.allocate_token_bitmask(1, len(TOKENIZER))
    markers = TOKENIZER.encode("<|open|><|close|><|sep|><|end_of_msg|>")
    for _ in range(5):
        matcher, ids = xgrammar.GrammarMatcher(grammar), []
        while not matcher.is_terminated():
            matcher.fill_next_token_bitmask(mask)
            bits = int.from_bytes(mask.numpy().tobytes(), "little")
            allowed = [id_ for id_ in markers if bits >> id_ & 1]
            ids.append(rng.choice(allowed or [id_ for id_ in range(128) if bits >> id_ & 1]))
            assert matcher.accept_token(ids[-1])
        (call,) = read_reply(TOKENIZER.decode(ids), in_thought=True).calls
        assert is_valid(schema, json.loads(call.arguments)), call


def test_a_tool_that_is_not_strict_takes_any_arguments_but_keeps_its_name():
    body = request(holding(SMALL))
    body["tools"][0]["function"]["strict"] = False
    assert accepts(compiled(body), "Wait.", {"y": "a < b", "z": [{"k": None}]})
    body["tools"][0]["function"]["name"] = "g"
    assert not accepts(compiled(body), arguments={})


@pytest.mark.parametrize(
    ("choice", "allowed"),
    [
        ("auto", [True, True, True]),
        ("required", [False, False, True]),
        ("none", [True, False, False]),
    ],
)
def test_what_each_tool_choice_allows(choice, allowed):
    grammar = compiled(request(holding(SMALL), tool_choice=choice))
    assert [accepts(grammar, "Hi"), accepts(grammar), accepts(grammar, "", {"x": 1})] == allowed


def test_a_response_format_beside_tools_allows_a_call_or_an_answer_in_that_format():
    answer = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"oneOf": [CAT, DOG]}}}
    grammar = compiled(request(holding(SMALL), tool_choice="auto", response_format=answer))
    assert accepts(grammar, '{"kind": "dog"}')
    assert accepts(grammar, arguments={"x": 1})
    assert not accepts(grammar, '{"kind": "hen"}')


def test_a_string_in_json_may_hold_other_models_markers_but_not_k3s():
    body = {"messages": user("Hi"), "response_format": {"type": "json_object"}}
    grammar = compiled(body)
    assert accepts(grammar, '{"a": "<|im_start|><|system|><|endoftext|><|channel|> f <| x"}')
    for marker in TOKENIZER.encode("<|open|><|close|><|sep|><|end_of_msg|>"):
        matcher = xgrammar.GrammarMatcher(grammar)
        opening = TOKENIZER.encode('<|close|>think<|sep|><|open|>response<|sep|>{"a": "b')
        assert all(map(matcher.accept_token, opening))
        assert not matcher.accept_token(marker)


def test_a_servers_limit_on_white_space_holds():
    body = {"messages": user("Hi"), "response_format": {"type": "json_object"}}
    answers = ['{"a": 1}', '{"a":\n  1}']
    assert [accepts(compiled(body), answer) for answer in answers] == [True, True]
    assert [accepts(compiled(body, most_spaces=1), answer) for answer in answers] == [True, False]


def test_a_schema_pasted_into_another_keeps_its_own_definitions():
    pasted = {"type": "array", "items": {"$ref": "#/$defs/c"}, "$defs": {"c": COLOUR}}
    grammar = compiled(request(holding(pasted)))
    assert [accepts(grammar, arguments={"x": [x]}) for x in ("red", "green")] == [True, False]


def test_a_pattern_that_xgrammar_cannot_compile_is_not_enforced():
    grammar = compiled(request(holding({"type": "string", "pattern": r"^(?!\.)\p{L}+\b$"})))
    assert accepts(grammar, arguments={"x": "red"})


CHAIN = {str(n): {"type": "array", "items": {"$ref": f"#/$defs/{n + 1}"}} for n in range(999)}
CHOICES = [{"anyOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(30)]


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        (holding({"$ref": "#/$defs/lost"}), "refers to '#/.defs/lost', which is not inside it"),
        (holding({"$ref": "urn:elsewhere"}), "not inside it"),
        (holding({"allOf": [COLOUR, SMALL]}), "No object meets the parameters of the tool f"),
        ({"$ref": "#"}, "No object meets"),
        (holding({"type": "integer", "minimum": "1", "maximum": 3}), "not valid JSON Schema"),
        (holding({"$ref": "#/$defs/0"}, **{"$defs": CHAIN}), "nested too deeply"),
        ({"allOf": CHOICES}, "too many ways"),
    ],
)
def test_a_schema_that_cannot_be_met_names_its_cause(schema, cause):
    with pytest.raises(RequestError, match=cause):
        compiled(request(schema))
