"""The same token ids as the released encoder: for its recorded conversations, and for new ones."""

import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from k3_plugin.chat.segments import IMAGE_PLACEHOLDER, image_prompt
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from tests import moonshot
from tests.reference_data import reference_file

seeded = settings(max_examples=120, deadline=None, derandomize=True, database=None)

FRAGMENTS = [
    *(
        "漢字",
        "かなカナ",
        "한글",
        "𠮷",
        "，。",
        "👩‍👩‍👧",
        "🇫🇷",
        "❤️",
        "é",
        "e\u0301",
        "ǅ",
        "العربية",
    ),
    *(" ", "  \n", "\r\n", "\t", "\u3000", "\x85", "\x1c", "\0", " " * 70, "\n" * 9),
    *("I'LL", "don't", "camelCase", "12345", "&", '"', "\\", "{}", "[EOS]", "<|sep|>"),
    *("<|open|>tools<|sep|>", "<|end_of_msg|>", "<|media_pad|>", IMAGE_PLACEHOLDER),
]
texts = st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=6), max_size=6).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
objects = st.dictionaries(texts, values, max_size=3)
schemas = st.recursive(
    st.fixed_dictionaries({"type": st.sampled_from(["string", "number"]), "description": texts}),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner})
        | st.fixed_dictionaries({"properties": st.dictionaries(texts, inner, max_size=3)})
    ),
    max_leaves=5,
)
functions = st.fixed_dictionaries({"name": texts, "parameters": schemas})
tools = st.lists(
    st.fixed_dictionaries({"type": st.just("function"), "function": functions}), max_size=2
)
parts = st.lists(st.fixed_dictionaries({"type": st.just("text"), "text": texts}), max_size=2)
contents = st.none() | texts | parts
ids = st.sampled_from(["a", "b", "c"])
# This copy of their encoder writes a value afresh. Newer ones keep its bytes, as ours does.
spelt = objects.map(lambda values: json.dumps(values, ensure_ascii=False))
arguments = st.none() | objects | spelt | texts.map("{{broken {}".format)
calls = st.fixed_dictionaries(
    {"function": st.fixed_dictionaries({"name": texts, "arguments": arguments})},
    optional={"id": ids},
)


def messages_of(role, required=(), **optional):
    fixed = {"role": st.just(role), "content": contents, **dict(required)}
    return st.fixed_dictionaries(fixed, optional=optional)


messages = st.lists(
    messages_of("user", name=texts)
    | messages_of("system", name=texts, tools=tools)
    | messages_of("assistant", reasoning_content=texts, tool_calls=st.lists(calls, max_size=3))
    | messages_of("tool", {"name": texts}, tool_call_id=ids),
    max_size=6,
)
options = st.fixed_dictionaries(
    {},
    optional={
        "tools": tools,
        "thinking": st.booleans(),
        "add_generation_prompt": st.booleans(),
        "thinking_effort": st.sampled_from(["low", "high", "max"]),
        "tool_choice": st.sampled_from(["auto", "none", "required", {"type": "function"}]),
        "response_format": st.sampled_from([{"type": "text"}, {"type": "json_object"}])
        | schemas.map(lambda s: {"type": "json_schema", "json_schema": {"schema": s}}),
    },
)


@pytest.fixture(scope="module")
def theirs(folder):
    return moonshot.module("tokenization_kimi").TikTokenTokenizer.from_pretrained(folder)


def test_the_38_recorded_conversations():
    vocabulary = Vocabulary.load(reference_file("kimi-k3/tiktoken.model").parent)
    lines = reference_file("fixtures/xtml_vectors.jsonl").read_text().splitlines()
    assert len(lines) == 38
    for case in map(json.loads, lines):
        segments = render(**case["request"])
        assert list(map(list, segments)) == case["segments"], case["name"]
        assert vocabulary.encode_segments(segments) == case["token_ids"], case["name"]


@seeded
@given(messages, options)
def test_conversations(tokenizer, theirs, messages, options):
    expected = theirs.apply_chat_template(messages, tokenize=True, **options)
    assert tokenizer.apply_chat_template(messages, tokenize=True, **options) == expected


def test_results_in_any_order_and_images_in_any_turn(tokenizer, theirs):
    image = {"type": "image_url", "image_url": {"url": ""}}
    called = [{"id": name, "function": {"name": name.upper(), "arguments": "{}"}} for name in "abc"]
    messages = [
        {"role": "user", "content": [image, {"type": "text", "text": f"x{IMAGE_PLACEHOLDER}y"}]},
        {"role": "assistant", "tool_calls": called},
        *({"role": "tool", "tool_call_id": name, "content": [image]} for name in "cab"),
    ]
    options = {"tokenize": True, "image_prompts": [image_prompt(n, 1000 * n) for n in range(1, 6)]}
    expected = theirs.apply_chat_template(messages, **options)
    assert tokenizer.apply_chat_template(messages, **options) == expected


@seeded
@given(texts)
@example("a" + " " * 25_000 + "b" + "\n" * 50_001 + "漢" * 25_001 + " ab" * 5)
@example("word " * 79_999 + "straddles the longest piece")
def test_raw_text_and_its_decoding(tokenizer, theirs, text):
    ids = tokenizer.encode(text)
    assert ids == theirs.encode(text)
    assert tokenizer.decode(ids) == theirs.decode(ids) == text
    assert tokenizer.convert_tokens_to_string(tokenizer.convert_ids_to_tokens(ids)) == text


def test_every_token_has_the_same_name(tokenizer, theirs):
    assert tokenizer.get_vocab() == theirs.get_vocab()
    assert len(tokenizer) == len(theirs)
