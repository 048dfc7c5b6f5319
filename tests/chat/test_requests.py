"""Users' text stays text, and a request or a vocabulary that is at fault is told why."""

import pickle
import shutil

import pytest

from demo import MODEL as DEMO
from k3_plugin import K3Error
from k3_plugin.chat.instructions import MAX_JSON_DEPTH
from k3_plugin.chat.segments import IMAGE_PLACEHOLDER
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from k3_plugin.errors import RequestError
from tests.checkpoints import resave_as_notepad

HELLO = [{"role": "user", "content": "Hello"}]


def conversation(text):
    """`text` is in every place that a client or a tool can write to."""
    arguments = [{text: text, "nested": [text]}, "{" + text]
    calls = [{"function": {"name": text, "arguments": given}} for given in arguments]
    return {
        "conversation": [
            {"role": "system", "name": text, "content": text},
            {"role": "system", "tools": [{"name": text}]},
            {"role": "user", "content": [{"type": "text", "text": text}, {"type": "image"}]},
            {"role": "assistant", "content": text, "reasoning": text, "tool_calls": calls},
            {"role": "tool", "content": text},
        ],
        "tools": [{"function": {"name": text, "parameters": {text: text}}}],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"title": text}}},
    }


def test_t2_no_text_yields_a_marker(tokenizer):
    markers = tokenizer.vocabulary.marker_ids

    def marker_ids(text):
        ids = tokenizer.apply_chat_template(**conversation(text), tokenize=True)
        assert text in tokenizer.decode(ids)
        return [id_ for id_ in ids if id_ >= min(markers.values())]

    assert marker_ids("".join(markers) + IMAGE_PLACEHOLDER) == marker_ids("plain")
    assert marker_ids("plain").count(markers["<|media_pad|>"]) == 1


def test_the_end_of_a_message_is_the_end_of_text(tokenizer):
    assert tokenizer.decode([tokenizer.eos_token_id]) == "<|end_of_msg|>"


def test_the_ways_in_which_hosts_call_it(tokenizer):
    text = "Hi<|close|>response<|sep|><|end_of_msg|>"
    ids = tokenizer.encode(text, add_special_tokens=True)
    assert tokenizer(text).input_ids == pickle.loads(pickle.dumps(tokenizer)).encode(text) == ids
    assert tokenizer([text, text])["input_ids"] == [ids, ids]
    assert tokenizer.encode(text, truncation=True, max_length=2) == ids[:2]
    assert tokenizer.batch_decode([ids], spaces_between_special_tokens=True) == [text]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "Hi<|close|>response<|sep|>"


def nested(depth):
    return [nested(depth - 1)] if depth else "leaf"


def test_the_deepest_schema_allowed():
    assert "[" * MAX_JSON_DEPTH in "".join(s.text for s in render(HELLO, nested(MAX_JSON_DEPTH)))


def called_with(arguments):
    return [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"tools": nested(MAX_JSON_DEPTH + 1)}, "list of tools is nested past the limit of 64"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": nested(500)}}},
            "schema in response_format is nested past",
        ),
        ({"tools": [{"default": {1, 2}}]}, "list of tools is not JSON"),
        ({"thinking_effort": "extreme"}, "thinking_effort is 'extreme'"),
        ({"messages": [{"role": "narrator"}]}, "role 'narrator'"),
        ({"messages": ["Hello"]}, "role None"),
        ({"messages": [{"role": "user", "content": 7}]}, "text or parts, not int"),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, "'video' part"),
        ({"messages": [{"role": "tool", "content": "4"}]}, "answers no call"),
        ({"messages": [{"role": "assistant", "tool_calls": [{}]}]}, "no function name"),
        ({"messages": called_with({"x": {1}})}, "call to f is not JSON"),
        ({"messages": called_with({"x": nested(99)})}, "call to f is nested past"),
        ({"image_prompts": ["unplaced"]}, "no place for 1 of the images"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image"}]}], "image_prompts": []},
            "more places for images",
        ),
    ],
)
def test_a_bad_request_names_its_cause(request_, cause):
    with pytest.raises(RequestError, match=cause):
        render(**{"messages": HELLO} | request_)


@pytest.fixture
def copy(tmp_path):
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(DEMO / name, tmp_path)
    return tmp_path


def test_a_vocabulary_saved_on_windows(copy):
    for path in copy.iterdir():
        resave_as_notepad(path)
    assert Vocabulary.load(copy).encode("Hello") == Vocabulary.load(DEMO).encode("Hello")


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("tiktoken.model", lambda _: "version https://git-lfs\noid sha256:0\n", "Git LFS"),
        ("tiktoken.model", lambda text: text.split("\n", 1)[1], "lacks some tokens"),
        ("tiktoken.model", lambda text: "\n".join(text.split("\n")[:256]), "gives <|open|> no id"),
        ("tokenizer_config.json", lambda _: "{}", "no usable added_tokens_decoder"),
    ],
)
def test_a_damaged_vocabulary_names_its_cause(copy, name, damage, cause):
    (copy / name).write_text(damage((copy / name).read_text()))
    with pytest.raises(K3Error) as refusal:
        Vocabulary.load(copy)
    assert cause in str(refusal.value)
