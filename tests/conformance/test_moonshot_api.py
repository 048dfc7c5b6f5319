"""Both hosts answer as Moonshot's API does, over the chat, Responses and Messages routes."""

import json
import random
import re

import openai
import pytest

from demo import MODEL, quiz
from k3_plugin.chat.tokenizer import K3Tokenizer
from tests.chat.conversations import ROUTES, Conversation
from tests.hosts.chat import mainly_streamed, mainly_whole, user
from tests.pictures import content_part, encoded

TOKENIZER = K3Tokenizer(MODEL)
QUESTION = user("Alice lives in Oslo. Bob lives in Lima. Where does Bob live?")
WEATHER = user("What is the weather in Oslo?")
either_way = pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])


@pytest.fixture
def server(chat_server):
    return chat_server


def last_prompt(server):
    """A host logs a prompt before it starts on the reply."""
    return json.loads(re.findall(r"\binput_ids=(\[[\d, ]+\])", server.log)[-1])


def strict_tool(city, **definitions):
    schema = {"type": "object", "properties": {"city": city}, "required": ["city"], **definitions}
    return {"name": "get_weather", "parameters": schema, "strict": True}


@pytest.mark.parametrize(
    "seeds", [range(4), pytest.param(range(4, 60), marks=pytest.mark.exhaustive)]
)
def test_one_conversation_is_one_prompt_on_every_route(server, seeds):
    for seed in seeds:
        conversation = Conversation(random.Random(seed))
        expected = conversation.expected_ids(MODEL)
        for api, route in ROUTES.items():
            body = getattr(conversation, api)() | {"model": server.name, "stream": seed % 2 == 1}
            response = server.http.post(route, json=body)
            assert response.is_success, (seed, api, response.text)
            assert last_prompt(server) == expected, (seed, api)


@mainly_streamed
def test_a_turn_is_continued(server, stream):
    begun = {"role": "assistant", "content": "Bob lives"}
    flag = {"extra_body": {"continue_final_message": True}}
    thought = server.chat(QUESTION).reasoning
    for turn, options in [
        (begun, flag | {"thinking": False}),
        (begun | {"partial": True}, {"thinking": False}),
        (begun | {"reasoning_content": thought}, flag),
    ]:
        assert server.chat([*QUESTION, turn], stream, **options)[:2] == ("", " in Lima.")

    first, space, rest = thought.partition(" ")
    thinking = {"role": "assistant", "reasoning_content": first, "partial": True}
    assert server.chat([*QUESTION, thinking], stream)[:2] == (space + rest, "Bob lives in Lima.")


@either_way
def test_usage_leaves_out_only_the_tag_that_opens_a_new_reply(server, stream):
    begun = {"role": "assistant", "content": "Bob lives", "partial": True}
    for messages, uncounted in [([*QUESTION, begun], 0), (QUESTION, 3)]:
        usage = server.chat(messages, stream, max_tokens=1).usage
        assert usage.prompt_tokens == len(last_prompt(server)) - uncounted == usage.total_tokens - 1


def test_the_other_routes_continue_a_turn_too(server):
    begun = {"role": "assistant", "content": "Bob lives"}
    options = {"model": server.name, "max_tokens": 20, "thinking": {"type": "disabled"}}
    (block,) = server.anthropic.messages.create(messages=[*QUESTION, begun], **options).content
    items = [*QUESTION, begun | {"status": "incomplete"}]
    options = {"model": server.name, "reasoning": {"effort": "none"}, "temperature": 0}
    assert server.client.responses.create(input=items, **options).output_text == " in Lima."
    assert block.text == " in Lima."


@mainly_whole
def test_a_tool_from_a_later_turn_is_called(server, stream):
    later = {"role": "system", "content": "", "tools": [quiz.WEATHER_TOOL]}
    named = {"type": "function", "function": {"name": "get_weather"}}
    for messages, choice in [
        ([later, *WEATHER], "auto"),
        ([*WEATHER, later], "required"),
        ([later, *WEATHER], named),
    ]:
        reply = server.chat(messages, stream, tool_choice=choice)
        assert [call["function"]["name"] for call in reply.calls] == ["get_weather"]
        assert reply.finish == "tool_calls"
    with pytest.raises(openai.BadRequestError, match="Only a system turn"):
        server.chat([WEATHER[0] | {"tools": [quiz.WEATHER_TOOL]}], stream)


@mainly_streamed
def test_a_strict_tool_follows_a_reference(server, stream):
    tool = strict_tool({"$ref": "#/$defs/city"}, **{"$defs": {"city": {"enum": ["Lima", "Rome"]}}})
    options = {"tools": [{"type": "function", "function": tool}], "tool_choice": "required"}
    # vLLM would start its own grammar inside a thought that it is told to hide.
    (call,) = server.chat(WEATHER, stream, extra_body={"include_reasoning": False}, **options).calls
    assert json.loads(call["function"]["arguments"])["city"] in ("Lima", "Rome")


@mainly_whole
def test_each_way_to_turn_off_the_thought(server, stream):
    for fields in [
        {"thinking": {"type": "disabled"}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ]:
        assert server.chat(QUESTION, stream, extra_body=fields)[:2] == ("", "Bob lives in Lima.")


def test_vllm_keeps_its_own_name_for_the_thought(host, server):
    if host != "vllm":
        pytest.skip("SGLang has only Moonshot's name")
    request = {"model": server.name, "messages": QUESTION}
    chunks = server.client.chat.completions.create(stream=True, **request)
    streamed = [chunk.choices[0].delta.model_extra for chunk in chunks]
    whole = server.client.chat.completions.create(**request).choices[0].message.model_extra
    thought = "".join(fields.get("reasoning", "") for fields in streamed)
    assert thought == whole["reasoning"] == whole["reasoning_content"] != ""


@mainly_whole
def test_a_chat_goes_on_after_arguments_that_are_not_an_object(server, stream):
    for arguments in ("[1,2]", "{oops"):
        call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
        result = {"role": "tool", "tool_call_id": "a", "content": "rainy"}
        messages = [*WEATHER, {"role": "assistant", "tool_calls": [call]}, result]
        server.chat(messages, stream, max_tokens=1)
        assert f"<|sep|>{arguments}<|close|>" in TOKENIZER.decode(last_prompt(server))


@either_way
def test_the_reply_stops_at_eos(server, stream):
    reply = server.chat(QUESTION, stream, logit_bias={TOKENIZER.encode("[EOS]")[0]: 100})
    assert (reply[:2], reply.finish, reply.usage.completion_tokens) == (("", ""), "stop", 1)


def test_an_image_stays_with_its_result(server):
    calls = [
        {"id": id_, "type": "function", "function": {"name": id_, "arguments": "{}"}}
        for id_ in "ab"
    ]
    pictures = [content_part(encoded(quiz.picture(seed).image.resize((56, 56)))) for seed in (0, 1)]

    def scores(ids, images):
        results = [
            {"role": "tool", "tool_call_id": id_, "content": [image]}
            for id_, image in zip(ids, images, strict=True)
        ]
        messages = [
            {"role": "assistant", "tool_calls": calls},
            *results,
            *user(quiz.PICTURE_QUESTION),
        ]
        options = {"max_tokens": 4, "logprobs": True, "top_logprobs": 3, "temperature": 0}
        options["extra_body"] = {"cache_salt": str(random.random())}
        (choice,) = server.client.chat.completions.create(
            model=server.name, messages=messages, **options
        ).choices
        return [top.logprob for token in choice.logprobs.content for top in token.top_logprobs]

    assert scores("ab", pictures) == scores("ba", pictures[::-1]) != scores("ba", pictures)


# The grammar makes the model write this with no spaces, which is not how a client would.
ODD_TOOL = strict_tool({"const": ["Oslo", {"n": 1}]})
ODD_BYTES = '["Oslo",{"n":1}]'
ONE_CALL = {"parallel_tool_calls": False}


def send_back_over_chat(server, stream):
    options = {"tools": [{"type": "function", "function": ODD_TOOL}], "stream": stream, **ONE_CALL}
    reply = server.chat(WEATHER, **options)
    yield reply.reasoning
    result = {"role": "tool", "tool_call_id": reply.calls[0]["id"], "content": "rainy"}
    server.chat([*WEATHER, reply.as_message(), result], max_tokens=1, **options)
    yield


def respond(server, stream, **options):
    options = {"model": server.name, "temperature": 0, "max_output_tokens": 120} | options
    response = server.client.responses.create(stream=stream, **options)
    return list(response)[-1].response if stream else response


def send_back_over_responses(server, stream):
    options = {"tools": [{"type": "function"} | ODD_TOOL], **ONE_CALL}
    response = respond(server, stream, input=WEATHER, **options)
    thought, call = response.output
    yield thought.content[0].text
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "rainy"}
    options["max_output_tokens"] = 1
    respond(server, stream, input=[*WEATHER, thought, call, result], **options)
    yield
    respond(server, stream, input=[result], previous_response_id=response.id, **options)
    yield


def send_back_over_messages(server, stream):
    tool = {"name": ODD_TOOL["name"], "input_schema": ODD_TOOL["parameters"], "strict": True}
    options, client = {"model": server.name, "tools": [tool]}, server.anthropic.messages
    options["tool_choice"] = {"type": "auto", "disable_parallel_tool_use": True}
    if stream:
        with client.stream(messages=WEATHER, max_tokens=120, **options) as events:
            reply = events.get_final_message()
    else:
        reply = client.create(messages=WEATHER, max_tokens=120, **options)
    thought, call = reply.content
    assert reply.stop_reason == "tool_use"
    yield thought.thinking
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "rainy"}
    messages = [*WEATHER, {"role": "assistant", "content": reply.content}, *user([result])]
    client.create(messages=messages, max_tokens=1, **options)
    yield


@mainly_streamed
@pytest.mark.parametrize(
    "send_back", [send_back_over_chat, send_back_over_responses, send_back_over_messages]
)
def test_a_reply_that_is_sent_back_is_what_was_generated(server, send_back, stream):
    steps = send_back(server, stream)
    thought, first = next(steps), last_prompt(server)
    generated = (
        f"{thought}<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|>"
        '<|open|>tools<|sep|><|open|>call tool="get_weather" index="1"<|sep|>'
        f'<|open|>argument key="city" type="array"<|sep|>{ODD_BYTES}<|close|>argument<|sep|>'
    )
    for _ in steps:
        second = last_prompt(server)
        assert second[: len(first)] == first
        assert TOKENIZER.decode(second[len(first) :]).startswith(generated)


@pytest.mark.parametrize(
    "options",
    [
        {"messages": WEATHER, "tools": [quiz.WEATHER_TOOL]},
        {"messages": QUESTION, "response_format": quiz.ANSWER_FORMAT},
    ],
    ids=["a call", "a format"],
)
def test_the_models_own_token_ids_come_back(server, options):
    body = options | {"model": server.name, "temperature": 0, "return_token_ids": True}
    (choice,) = server.http.post(ROUTES["chat"], json=body).json()["choices"]
    generated = choice.get("token_ids") or choice["response_token_ids"]
    server.chat([*options["messages"], choice["message"]], max_tokens=1)
    assert TOKENIZER.decode(generated[-1:]) == "<|end_of_msg|>"
    assert f", {str(generated)[1:-1]}, " in str(last_prompt(server))


@mainly_streamed
def test_responses_take_a_format_and_each_kind_of_tool(server, stream):
    answer = {"type": "json_schema"} | quiz.ANSWER_FORMAT["json_schema"]
    response = respond(server, stream, input=QUESTION, text={"format": answer})
    assert json.loads(response.output_text) == {"answer": "Lima"}

    function = {"type": "function"} | quiz.WEATHER_TOOL["function"]
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    for tool, kind, namespace in [
        (
            {"type": "namespace", "name": "sky", "description": "", "tools": [function]},
            "function_call",
            "sky",
        ),
        ({"type": "custom", "name": "get_weather", "format": grammar}, "custom_tool_call", None),
    ]:
        call = respond(server, stream, input=WEATHER, tools=[tool]).output[-1]
        assert (call.type, call.name, call.namespace) == (kind, "get_weather", namespace)
