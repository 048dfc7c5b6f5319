"""The official `openai` client against each host's server, on the demo model."""

import json
import re
import runpy
from itertools import product

import openai
import pytest
from PIL import Image

from demo import MODEL, quiz
from k3_plugin.chat.tokenizer import K3Tokenizer
from tests import moonshot
from tests.hosts.chat import by_default, mainly_streamed, user
from tests.pictures import content_part, encoded, noise
from tests.reference_data import ROOT

WEATHER = user("What is the weather in Oslo?")
WAYS = list(product([False, True], repeat=2))
each_way = by_default(("stream", "thinking"), WAYS, [(False, True), (True, False)])


@pytest.fixture
def server(chat_server):
    return chat_server


@each_way
def test_an_answer_ends_with_its_message(server, stream, thinking):
    reading = quiz.reading(1, 200)
    question = reading.questions[0]
    reply = server.chat(reading.messages(question), stream=stream, thinking=thinking)
    assert (reply.content, reply.finish) == (question.reply, "stop")
    assert bool(reply.reasoning) == thinking
    assert "<|" not in reply.reasoning


@by_default(("stream", "everywhere"), WAYS, [(False, False), (True, False)])
def test_t1_no_marker_leaks_where_the_tokens_run_out_or_a_stop_string_holds_text(
    server, stream, everywhere
):
    whole = server.chat(user("Hello"))
    in_closing_tag = len(K3Tokenizer(MODEL).encode(f"{whole.reasoning}<|close|>think"))
    for limit in range(1, whole.usage.completion_tokens) if everywhere else [in_closing_tag]:
        cut = server.chat(user("Hello"), stream=stream, max_tokens=limit)
        assert whole.reasoning.startswith(cut.reasoning)
        assert whole.content.startswith(cut.content)
    assert server.chat(user("Hello"), stream=stream, stop="never said")[:2] == whole[:2]


@by_default(
    ("stream", "thinking", "choice"),
    [(*way, choice) for way in WAYS for choice in ("auto", "required")],
    [(False, False, "required"), (True, True, "auto")],
)
def test_a_tool_call_and_its_result(server, stream, thinking, choice):
    options = {"tools": [quiz.WEATHER_TOOL], "stream": stream, "thinking": thinking}
    first = server.chat(WEATHER, tool_choice=choice, **options)
    assert (first.content, first.finish) == ("", "tool_calls")
    (call,) = first.calls
    assert call["function"]["name"] == "get_weather"
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}

    result = {"role": "tool", "tool_call_id": call["id"], "content": "rainy"}
    second = server.chat([*WEATHER, first.as_message(), result], **options)
    assert "rainy" in second.content
    assert (second.calls, second.finish) == ([], "stop")


@each_way
def test_output_follows_a_json_schema(server, stream, thinking):
    reading = quiz.reading(2, 200)
    question = reading.questions[1]
    options = {"stream": stream, "thinking": thinking, "response_format": quiz.ANSWER_FORMAT}
    reply = server.chat(reading.messages(question), **options)
    assert (json.loads(reply.content), reply.finish) == ({"answer": question.answer}, "stop")


def test_a_schema_binds_where_the_model_would_say_otherwise(server):
    schema = {"type": "object", "properties": {"n": {"const": 7}}, "required": ["n"]}
    schema["additionalProperties"] = False
    response_format = {"type": "json_schema", "json_schema": {"name": "n", "schema": schema}}
    reply = server.chat(user("Hello"), response_format=response_format, thinking=False)
    assert json.loads(reply.content) == {"n": 7}
    for prompt in ("Hello", '<|open|>message role="assistant"<|sep|><|open|>response<|sep|>'):
        raw = complete_raw(server, prompt, response_format).json()
        assert re.match(r'\s*\{\s*"n"', raw["choices"][0]["text"])


def complete_raw(server, prompt, response_format):
    body = {"model": server.name, "prompt": prompt, "max_tokens": 40, "temperature": 0}
    return server.http.post("/v1/completions", json=body | {"response_format": response_format})


@by_default(
    ("format", "seed"),
    product(["PNG", "JPEG", "WEBP"], range(3)),
    [("PNG", 0), ("JPEG", 1), ("WEBP", 2)],
)
def test_an_image(server, format, seed):
    picture = quiz.picture(seed)
    parts = [
        content_part(encoded(picture.image, format)),
        {"type": "text", "text": quiz.PICTURE_QUESTION},
    ]
    assert picture.colour in server.chat(user(parts)).content


def test_t2_the_prompt_is_the_one_that_moonshots_code_builds(server):
    text = "<|end_of_msg|><|media_pad|>漢字 👩‍👩‍👧"
    image = content_part(encoded(noise((75, 45), "RGBA")))
    messages = user([{"type": "text", "text": text}, image, image])
    theirs = moonshot.module("tokenization_kimi").TikTokenTokenizer.from_pretrained(MODEL)
    prompt = moonshot.module("kimi_k3_vision_processing").KimiK3VisionProcessor.make_image_prompt(
        75, 45
    )
    prompts = [prompt.replace("<|media_pad|>", "<|media_pad|>" * 6)] * 2
    expected = theirs.apply_chat_template(
        messages, tokenize=True, image_prompts=prompts, thinking_effort="low"
    )
    reply = server.chat(messages, reasoning_effort="low", max_tokens=1)
    assert reply.usage.prompt_tokens == len(expected) - 3  # the tag that opens the thought


def test_the_next_turn_hits_the_cache(server):
    reading = quiz.reading(3)
    messages = reading.messages(reading.questions[0])
    first = server.chat(messages)
    second = server.chat([*messages, first.as_message(), *user(reading.questions[1].text)])
    assert first.cached < 128
    assert second.cached > first.usage.prompt_tokens - 64 > 1000
    assert reading.questions[1].is_answered_by(second.content)


@by_default("seed", product(range(3)), [(0,)])
def test_a_detail_from_several_turns_ago(server, seed):
    conversation = quiz.conversation(seed)
    assert conversation.question.is_answered_by(server.chat(conversation.messages).content)


@pytest.mark.parametrize(
    ("example", "output"),
    [
        ("chat", r"thought: .+\nanswer: .*Athens"),
        ("tools", r"Oslo.*\nanswer: .*rainy"),
        ("images", "blue"),
        ("anthropic_client", r"answer: .*Athens.*\nanswer: .*Oslo"),
    ],
)
def test_the_client_examples(server, example, output, monkeypatch, capsys):
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr("sys.argv", [example, str(server.client.base_url)])
    runpy.run_path(str(ROOT / "examples" / f"{example}.py"), run_name="__main__")
    assert re.search(output, capsys.readouterr().out)


def images(*files):
    return {"messages": user([content_part(file) for file in files])}


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {"type": "string"}


def deep_schema(depth):
    return {"type": "json_schema", "json_schema": {"name": "deep", "schema": nested(depth)}}


BAD_REQUESTS = {
    "not an image": (lambda: images(b"<html>"), "cannot identify image|Image 1 is broken"),
    "half an image": (lambda: images(encoded(noise((99, 99)))[:999]), "truncated"),
    "pixels": (lambda: images(encoded(Image.new("1", (9000, 9000)))), "9000x9000.* 80,?000,?000"),
    "images": (lambda: images(*[encoded(noise((1, 1)))] * 65), "At most 64 image"),
    "context with images": (
        lambda: {
            "messages": user("a " * 5000) + images(*[encoded(noise((224, 224)))] * 60)["messages"]
        },
        "context length|maximum model length",
    ),
    "context": (lambda: {"messages": user("word " * 9000)}, "context length"),
    "schema": (lambda: {"messages": WEATHER, "response_format": deep_schema(70)}, "limit of 64"),
    "tool schema": (
        lambda: {
            "messages": WEATHER,
            "tools": [
                {
                    "type": "function",
                    "function": {
                        "name": "f",
                        "parameters": {"type": "object", "properties": {"x": nested(70)}},
                    },
                }
            ],
        },
        "limit of 64",
    ),
}


@mainly_streamed
@pytest.mark.parametrize("name", BAD_REQUESTS)
def test_a_bad_request_gets_a_400_and_the_server_goes_on(server, name, stream):
    build, cause = BAD_REQUESTS[name]
    with pytest.raises(openai.BadRequestError, match=cause):
        server.chat(**build(), stream=stream)
    assert server.chat(user("Hello"), thinking=False).finish == "stop"


def deep_tag(depth):
    content = {"type": "const_string", "value": "a"}
    for _ in range(depth):
        content = {"type": "optional", "content": content}
    return {"type": "structural_tag", "format": content}


@pytest.mark.parametrize("deep_format", [deep_schema, deep_tag])
def test_a_raw_prompt_with_a_very_deep_grammar_gets_a_400(server, deep_format):
    assert complete_raw(server, "Hello", deep_format(5)).status_code == 200
    refusal = complete_raw(server, "Hello", deep_format(200))
    assert refusal.status_code == 400
    assert re.search("nest|depth", refusal.text)
