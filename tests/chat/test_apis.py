"""Each API's request gives the prompt that Moonshot's encoder gives for the same conversation."""

import json
import random

import pytest

from demo import MODEL
from k3_plugin.chat.apis import APIS, prompt_ids
from k3_plugin.chat.fields import image_part
from k3_plugin.chat.replies import read_reply
from k3_plugin.chat.request import ChatSettings
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.errors import RequestError
from tests.chat.conversations import Conversation
from tests.hosts.chat import user
from tests.hosts.parsers import xtml

VOCABULARY = Vocabulary.load(MODEL)
HELLO = user("Hello")


def read(api="chat", settings=None, **body):
    return APIS[api].read(body, settings or ChatSettings())


def prompt(api="chat", **body):
    return VOCABULARY.decode(read(api, **body).encode(VOCABULARY))


def tool(name="f"):
    return {"type": "function", "function": {"name": name}}


def test_generated_conversations_in_each_api():
    for seed in range(60):
        conversation = Conversation(random.Random(seed))
        expected = conversation.expected_ids(MODEL)
        for api in APIS:
            body = getattr(conversation, api)()
            assert read(api, **body).encode(VOCABULARY) == expected, (seed, api)
            if seed < 5:
                assert prompt_ids(body, MODEL) == expected, (seed, api)


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({"thinking": {"type": "disabled", "effort": "high"}}, None),
        ({"thinking": {"keep": "all"}}, "max"),
        ({"thinking": {"effort": "low"}, "reasoning_effort": "max"}, "low"),
        ({"thinking": {"type": "enabled"}, "reasoning_effort": "none"}, "max"),
        ({"thinking": {"type": "enabled", "budget_tokens": 2000}}, "max"),
        ({"reasoning": {"effort": "medium"}}, "high"),
        ({"reasoning": {"enabled": False}}, None),
        ({"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"}, None),
        ({"chat_template_kwargs": {"thinking_effort": "low"}, "reasoning_effort": "max"}, "low"),
    ],
)
def test_which_word_on_thinking_wins(fields, effort):
    assert read(messages=HELLO, **fields).effort == effort


def test_the_servers_settings_yield_to_the_request():
    quiet = ChatSettings(
        "kimi_k31", {"thinking": False, "reasoning_effort": "low"}, {"high": "max"}
    )
    asked = [{}, {"reasoning_effort": "medium"}, {"reasoning_effort": "high"}, {"thinking": {}}]
    efforts = [read(settings=quiet, messages=HELLO, **fields).effort for fields in asked]
    assert efforts == [None, "medium", "max", "low"]


@pytest.mark.parametrize(
    ("thought", "text", "effort", "ending"),
    [
        ("Hm", "Bob", "max", "⟨think⟩Hm⟨/think⟩⟨response⟩Bob"),
        ("", "Bob", "max", "⟨response⟩Bob"),
        ("Hm", "", "max", "⟨think⟩Hm"),
        ("Hm", "Bob", "none", "⟨response⟩Bob"),
        ("", "<|sep|>", "none", "⟨response⟩⟩"),
    ],
)
def test_a_continued_turn_is_left_open_in_each_api(thought, text, effort, ending):
    turn = {"role": "assistant", "reasoning_content": thought, "content": text}
    items = [{"type": "reasoning", "content": thought}, turn | {"status": "incomplete"}]
    blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": text}]
    chats = [
        read(messages=[*HELLO, turn], continue_final_message=True, reasoning_effort=effort),
        read(messages=[*HELLO, turn | {"partial": True}], reasoning_effort=effort),
        read("responses", input=HELLO + items, reasoning={"effort": effort}),
        read(
            "messages",
            messages=[*HELLO, turn | {"content": blocks}],
            output_config={"effort": effort},
        ),
    ]
    expected = xtml(f'Hello⟨/message⟩<|end_of_msg|>⟨message role="assistant"⟩{ending}')
    for chat in chats:
        ids = chat.encode(VOCABULARY)
        assert VOCABULARY.decode(ids).endswith(expected)
        assert ids[-1] not in VOCABULARY.marker_ids.values()
        assert chat.opens_thought == (not text)


def call(arguments):
    return xtml(f'⟨tools⟩⟨call tool="f" index="1"⟩{arguments}⟨/call⟩⟨/tools⟩⟨/message⟩')


def argument(kind, text):
    return f'⟨argument key="k&quot;{kind}" type="{kind}"⟩{text}⟨/argument⟩'


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        argument("string", ' "é"\\n\n') + argument("array", "[1,2 ,\n3]"),
        argument("number", "1.0") + argument("object", '{"\\u00e9":1e3,"2":[],"1":null}'),
    ],
)
def test_a_call_that_is_sent_back_is_the_bytes_that_were_written(arguments):
    written = xtml("Hm⟨/think⟩⟨response⟩ Wait.\n⟨/response⟩") + call(arguments)
    reply = read_reply(written, in_thought=True, respelt_tools={"f"})
    (made,) = reply.calls
    as_sent = {"id": made.id, "call_id": made.id, "name": "f", "arguments": made.arguments}
    # As JavaScript would hold them.
    values = json.loads(made.arguments, parse_float=lambda number: int(float(number)))
    values = {k: dict(sorted(v.items())) if isinstance(v, dict) else v for k, v in values.items()}
    turn = {"role": "assistant", "content": reply.text}
    blocks = [
        {"type": "thinking", "thinking": reply.thought},
        {"type": "text", "text": reply.text},
        {"type": "tool_use", "id": made.id, "name": "f", "input": values},
    ]
    items = [
        {"type": "reasoning", "content": reply.thought},
        turn,
        {"type": "function_call"} | as_sent,
    ]
    assert written in prompt(
        messages=[turn | {"reasoning": reply.thought, "tool_calls": [as_sent]}]
    )
    assert written in prompt("responses", input=items)
    assert written in prompt("messages", messages=[turn | {"content": blocks}])


def test_a_value_that_the_client_changed_is_not_taken_from_the_calls_id():
    (made,) = read_reply(call(argument("array", "[1,2]")), False, {"f"}).calls
    for id_, value in [(made.id, [1, 3]), (made.id, [True, 2]), (made.id[:-3], [1, 2])]:
        block = {"type": "tool_use", "id": id_, "name": "f", "input": {'k"array': value}}
        text = prompt("messages", messages=[{"role": "assistant", "content": [block]}])
        assert call(argument("array", json.dumps(value))) in text


@pytest.mark.parametrize("arguments", ["[1,2]", "7", '{"city": Oslo'])
def test_arguments_that_are_not_an_object_are_shown_as_they_are(arguments):
    turn = {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}
    assert call(f'⟨json type="object"⟩{arguments}⟨/json⟩') in prompt(messages=[turn])


def test_images_move_with_their_results():
    calls = [{"id": id_, "name": "f"} for id_ in "abc"]
    results = [{"role": "tool", "tool_call_id": id_, "content": [image_part(id_)]} for id_ in "cab"]
    chat = read(messages=[{"role": "assistant", "tool_calls": calls}, *results])
    assert chat.images == [image_part(id_) for id_ in "abc"]


def test_a_tool_that_a_search_finds_is_declared_after_the_results():
    found = {"name": "found", "parameters": {"type": "object"}}
    search = {"name": "tool_search", "parameters": {"type": "object"}}
    expected = prompt(
        tools=[{"function": search}],
        messages=[
            {"role": "assistant", "tool_calls": [{"id": "a", "name": "tool_search"}]},
            {"role": "tool", "tool_call_id": "a", "content": "found"},
            {"role": "system", "tools": [{"type": "function", "function": found}]},
        ],
    )
    result = {"type": "tool_result", "tool_use_id": "a"}
    result["content"] = [{"type": "tool_reference", "tool_name": "found"}]
    assert expected == prompt(
        "messages",
        tools=[
            {"name": "tool_search", "input_schema": {"type": "object"}},
            {"name": "found", "input_schema": {"type": "object"}, "defer_loading": True},
        ],
        messages=[
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "tool_search"}],
            },
            *user([result]),
        ],
    )
    deferred = {"type": "function", "defer_loading": True} | found
    assert expected == prompt(
        "responses",
        tools=[{"type": "tool_search", "execution": "client"} | search, deferred],
        input=[
            {"type": "tool_search_call", "call_id": "a", "arguments": {}},
            {"type": "tool_search_output", "call_id": "a", "tools": [deferred]},
        ],
    )


def test_a_removed_tool_stays_in_the_prompt_but_cannot_be_called():
    tools = [{"name": name, "input_schema": {}} for name in "fg"]
    removal = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "f"}}
    messages = [*HELLO, {"role": "system", "content": [removal]}]
    assert prompt("messages", tools=tools, messages=messages) == prompt(
        "messages", tools=tools, messages=HELLO
    )
    assert list(read("messages", tools=tools, messages=messages).choice.allowed) == ["g"]


def later(*tools, **fields):
    return {"messages": [{"role": "system", "tools": list(tools)} | fields, *HELLO]}


BEGUN = [*HELLO, {"role": "assistant", "content": "{", "partial": True}]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"messages": []}, "no messages"),
        (later(tool(), role="user"), "Only a system turn can declare tools"),
        (later(tool(), content="Hi"), "must have no content"),
        (later(tool("9lives")), "names a tool '9lives'"),
        (later({"function": {"name": "f"}}), "has no type"),
        (later(tool()) | {"tools": [tool()]}, "'f' is declared twice"),
        (later(None), "Each item of tools must be an object"),
        ({"tools": [{"type": "retrieval"}]}, "calls only functions"),
        ({"tool_choice": "required"}, "has no tools"),
        ({"tool_choice": tool("g"), "tools": [tool()]}, "names 'g'"),
        ({"tool_choice": "always"}, "tool_choice is 'always'"),
        ({"reasoning_effort": "extreme"}, "reasoning_effort is 'extreme'"),
        ({"thinking": True}, "thinking must be an object"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}},
            "has no schema",
        ),
        ({"messages": BEGUN, "response_format": {"type": "json_object"}}, "already begun"),
        ({"messages": user([{"type": "input_audio"}])}, "'input_audio' part"),
        ({"messages": user([image_part("data:,")])}, "has an image"),
        ({"input": [{"type": "item_reference"}]}, "'item_reference'"),
        ({"system": [{"type": "document", "source": {"type": "base64"}}]}, "'document' block"),
    ],
)
def test_a_bad_request_names_its_cause(body, cause):
    with pytest.raises(RequestError, match=cause):
        prompt_ids({"messages": HELLO} | body, MODEL)
