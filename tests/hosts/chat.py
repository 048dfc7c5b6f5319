"""A host's server with the tiered cache on, as the official `openai` client sees it."""

import json
import shutil
from importlib import import_module
from typing import NamedTuple

import anthropic
import openai
import pytest

from demo import MODEL
from tests import moonshot
from tests.hosts.tiered import TieredServer


def user(content):
    return [{"role": "user", "content": content}]


def by_default(names, rows, kept):
    """Parametrises a test. Only `make test-all` runs the rows that are not `kept`."""
    cases = [
        pytest.param(*row, marks=() if row in kept else pytest.mark.exhaustive) for row in rows
    ]
    return pytest.mark.parametrize(names, cases)


# Runs a test streamed and whole. The name says which of the two `make test` runs.
mainly_streamed = by_default("stream", [(False,), (True,)], [(True,)])
mainly_whole = by_default("stream", [(False,), (True,)], [(False,)])


def as_released(folder):
    """The demo model, with Moonshot's code beside it and named in its configs."""
    shutil.copytree(MODEL, folder)
    for path in moonshot.source_folder().glob("[a-z]*.py"):
        shutil.copy(path, folder)
    for name, classes in {
        "config.json": {"AutoConfig": "configuration_kimi_k3.KimiK3Config"},
        "tokenizer_config.json": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "preprocessor_config.json": {
            "AutoProcessor": "kimi_k3_processor.KimiK3Processor",
            "AutoImageProcessor": "kimi_k3_vision_processing.KimiK3VisionProcessor",
        },
    }.items():
        config = json.loads((folder / name).read_text())
        (folder / name).write_text(json.dumps(config | {"auto_map": classes}))
    return folder


class Reply(NamedTuple):
    reasoning: str
    content: str
    calls: list
    finish: str
    usage: object

    @property
    def cached(self):
        return getattr(self.usage.prompt_tokens_details, "cached_tokens", None) or 0

    def as_message(self):
        calls = {"tool_calls": self.calls} if self.calls else {}
        said = {"content": self.content, "reasoning_content": self.reasoning}
        return {"role": "assistant", **said, **calls}


class ChatServer(TieredServer):
    def __init__(self, host, model, folder, env=None, flags=(), **options):
        flags = [*import_module(f"tests.hosts.{host}_host").Api.CHAT_FLAGS, *flags]
        env = {"VLLM_ENABLE_RESPONSES_API_STORE": "1"} | (env or {})
        super().__init__(host, model, folder, env, flags, dtype=None, **options)
        self.name = str(model)
        self.client = openai.OpenAI(
            base_url=f"{self.http.base_url}/v1",
            api_key="none",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )
        self.anthropic = anthropic.Anthropic(
            base_url=str(self.http.base_url),
            api_key="none",
            max_retries=0,
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        )

    def chat(self, messages, stream=False, thinking=True, **options):
        request = {"model": self.name, "messages": messages, "temperature": 0, "max_tokens": 120}
        if not thinking:
            request["reasoning_effort"] = "none"
        if not stream:
            response = self.client.chat.completions.create(**request | options)
            (choice,) = response.choices
            return _assemble([choice.message], choice.finish_reason, response.usage)
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        chunks = list(self.client.chat.completions.create(**request | options))
        choices = [choice for chunk in chunks for choice in chunk.choices]
        return _assemble([c.delta for c in choices], choices[-1].finish_reason, chunks[-1].usage)


def _assemble(deltas, finish, usage):
    reasoning, content, calls = "", "", {}
    for delta in deltas:
        reasoning += delta.model_extra.get("reasoning_content") or ""
        content += delta.content or ""
        for position, part in enumerate(delta.tool_calls or ()):
            function = {"name": part.function.name, "arguments": ""}
            new = {"id": part.id, "type": "function", "function": function}
            call = calls.setdefault(getattr(part, "index", position), new)
            call["function"]["arguments"] += part.function.arguments or ""
    return Reply(reasoning, content, list(calls.values()), finish, usage)
