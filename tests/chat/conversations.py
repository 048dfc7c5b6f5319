"""Draws conversations, and writes each for Moonshot's encoder and as each API's client would."""

import json
from functools import cache

from tests import moonshot

ROUTES = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}
TEXTS = [
    "Hello",
    " two  words ",
    "漢字 👩‍👧",
    "a\n\n",
    '"&<',
    "<|end_of_msg|>",
    "<|kimi_image_placeholder|>",
]
VALUES = [*TEXTS, 7, 2.5, True, None, [1, ["é"]], {"b": {}, "a": 0}]
SCHEMAS = [
    {"type": "object", "properties": {"q": {"type": "string"}}, "required": ["q"]},
    {
        "properties": {"z": {"$ref": "#/$defs/z"}, "a": {"default": None}},
        "$defs": {"z": {"enum": [1]}},
    },
    {"type": "object", "properties": {"n": {"type": "int"}}},  # SGLang's own route would mend this
]
# What K3 is told for each effort that OpenAI's and Anthropic's clients send.
EFFORTS = {None: "max", "none": None, "minimal": "low", "low": "low", "medium": "high"}
EFFORTS |= {"high": "high", "xhigh": "max", "max": "max"}


class Conversation:
    def __init__(self, rng):
        self.rng, self.names = rng, (f"tool_{number}" for number in range(99))
        self.tools = self._tools(rng.randrange(3))
        self.turns = [{"role": "system", "content": self._parts()}] * rng.randrange(2)
        for _ in range(rng.randint(1, 3)):
            self.turns += self._exchange()
        self.turns.append({"role": "user", "content": self._parts()})
        self.effort = rng.choice(list(EFFORTS))
        self.choice = rng.choice([None, "auto", "none", "required"]) if self.tools else None
        self.schema = rng.choice([None, None, SCHEMAS[0]])

    def _parts(self):
        return self.rng.sample(TEXTS, self.rng.randint(1, 2))

    def _tools(self, count):
        choose = self.rng.choice
        return [
            {"name": next(self.names), "parameters": choose(SCHEMAS)}
            | choose([{}, {"description": choose(TEXTS)}])
            | choose([{}, {"strict": True}, {"strict": False}])
            for _ in range(count)
        ]

    def _exchange(self):
        rng = self.rng
        yield {"role": "user", "content": self._parts()}
        if rng.random() < 0.3:
            yield {"role": "system", "tools": self._tools(rng.randint(1, 2))}
        if rng.random() < 0.2:
            yield {"role": "system", "content": self._parts()}
        calls = [
            (f"id{rng.random()}", f"f{n}", dict(zip("ba", rng.sample(VALUES, n), strict=False)))
            for n in range(rng.randrange(4))
        ]
        text = self._parts()[: rng.randrange(2)] if calls else self._parts()
        thought = rng.choice(["", *TEXTS])
        yield {"role": "assistant", "content": text, "thought": thought, "calls": calls}
        for id_, _, _ in rng.sample(calls, len(calls)):
            yield {"role": "tool", "id": id_, "content": self._parts()}

    def _content(self, texts, kind="text"):
        if len(texts) == 1 and self.rng.random() < 0.5:
            return texts[0]
        return [{"type": kind, "text": text} for text in texts]

    def _with_nulls(self, tool):
        return {"description": None, "strict": None} | tool if self.rng.random() < 0.5 else tool

    def _chat_messages(self, write_tool):
        for turn in self.turns:
            message = {"role": turn["role"], "content": self._content(turn.get("content", []))}
            if "tools" in turn:
                message["tools"] = [_function(write_tool(tool)) for tool in turn["tools"]]
            if "id" in turn:
                message["tool_call_id"] = turn["id"]
            if "calls" in turn:
                message[self.rng.choice(["reasoning", "reasoning_content"])] = turn["thought"]
                message["tool_calls"] = [
                    {"id": id_} | _function({"name": name, "arguments": _json(arguments)})
                    for id_, name, arguments in turn["calls"]
                ]
            yield message

    def _format(self):
        details = {"name": "answer", "schema": self.schema}
        return self.schema and {"type": "json_schema", "json_schema": details}

    def expected_ids(self, folder):
        effort = EFFORTS[self.effort]
        return _moonshots_tokenizer(folder).apply_chat_template(
            list(self._chat_messages(dict)),
            tools=[_function(tool) for tool in self.tools],
            tokenize=True,
            thinking=effort is not None,
            thinking_effort=effort,
            tool_choice=self.choice,
            response_format=self._format(),
        )

    def chat(self):
        return _set(
            messages=list(self._chat_messages(self._with_nulls)),
            tools=[_function(self._with_nulls(tool)) for tool in self.tools],
            tool_choice=self.choice,
            reasoning_effort=self.effort,
            response_format=self._format(),
            max_tokens=1,
        )

    def responses(self):
        items = []
        for turn in self.turns:
            role = (
                self.rng.choice(["system", "developer"])
                if turn["role"] == "system"
                else turn["role"]
            )
            content = self._content(
                turn.get("content", []), "output_text" if "calls" in turn else "input_text"
            )
            if turn.get("thought"):
                thought = [{"type": "reasoning_text", "text": turn["thought"]}]
                items.append({"type": "reasoning", "summary": [], "content": thought})
            if "tools" in turn:
                items.append({"type": "additional_tools", "tools": _flat(turn["tools"])})
            elif "id" in turn:
                items.append(
                    {"type": "function_call_output", "call_id": turn["id"], "output": content}
                )
            elif content:
                items.append({"role": role, "content": content})
            items += [
                {
                    "type": "function_call",
                    "call_id": id_,
                    "name": name,
                    "arguments": _json(arguments),
                }
                for id_, name, arguments in turn.get("calls", ())
            ]
        return _set(
            input=items,
            tools=_flat(self.tools),
            tool_choice=self.choice,
            reasoning={"effort": self.effort} if self.effort else {"summary": "auto"},
            text=self.schema
            and {"format": {"type": "json_schema", "name": "a", "schema": self.schema}},
            max_output_tokens=1,
        )

    def messages(self):
        turns, tools = [], [_anthropics(tool) for tool in self.tools]
        for turn in self.turns:
            blocks = [{"type": "text", "text": text} for text in turn.get("content", ())]
            if "tools" in turn:
                tools += [_anthropics(tool) | {"defer_loading": True} for tool in turn["tools"]]
                references = ({"type": "tool_reference", "name": t["name"]} for t in turn["tools"])
                blocks = [{"type": "tool_addition", "tool": tool} for tool in references]
            if turn.get("thought"):
                blocks.insert(
                    0, {"type": "thinking", "thinking": turn["thought"], "signature": "x"}
                )
            blocks += [
                {"type": "tool_use", "id": id_, "name": name, "input": arguments}
                for id_, name, arguments in turn.get("calls", ())
            ]
            if "id" in turn:
                blocks = [{"type": "tool_result", "tool_use_id": turn["id"], "content": blocks}]
            role = "user" if turn["role"] == "tool" else turn["role"]
            if role == "user" and turns and turns[-1]["content"][-1]["type"] == "tool_result":
                turns[-1]["content"] += blocks
            else:
                turns.append({"role": role, "content": blocks})
        billing = {"type": "text", "text": f"x-anthropic-billing-header: {self.rng.random()}"}
        return _set(
            system=[billing, *(turns.pop(0)["content"] if turns[0]["role"] == "system" else ())],
            messages=turns,
            tools=tools,
            tool_choice=self.choice and {"type": self.choice.replace("required", "any")},
            thinking={"type": "disabled" if self.effort == "none" else "adaptive"},
            output_config=_set(
                effort=None if self.effort == "none" else self.effort,
                format=self.schema and {"type": "json_schema", "schema": self.schema},
            ),
            max_tokens=1,
        )


@cache
def _moonshots_tokenizer(folder):
    return moonshot.module("tokenization_kimi").TikTokenTokenizer.from_pretrained(folder)


def _set(**fields):
    return {name: value for name, value in fields.items() if value}


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _function(function):
    return {"type": "function", "function": function}


def _flat(tools):
    return [{"type": "function"} | tool for tool in tools]


def _anthropics(tool):
    return {name.replace("parameters", "input_schema"): value for name, value in tool.items()}
