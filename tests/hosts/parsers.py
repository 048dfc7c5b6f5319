"""Feeds replies to the parsers that a host serves with, cut in every way, and prints what differs.

Run it in the host's environment: `python -m tests.hosts.parsers HOST STEP`. Each reply comes a
token at a time, and in two pieces that are cut at every STEP-th token.
"""

import sys
from importlib import import_module
from itertools import accumulate, pairwise
from typing import NamedTuple

from demo import MODEL
from k3_plugin.chat.tokenizer import K3Tokenizer

TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("get_weather", "run")
]


class Parsed(NamedTuple):
    reasoning: str = ""
    content: str = ""
    calls: tuple = ()  # of names and arguments


def xtml(text):
    return text.replace("⟨/", "<|close|>").replace("⟨", "<|open|>").replace("⟩", "<|sep|>")


WEATHER = (
    '⟨call tool="get_weather" index="1"⟩⟨argument key="city" type="string"⟩Oslo⟨/argument⟩⟨/call⟩'
)
RUN = (
    '⟨call tool="run" index="2"⟩⟨argument key="a&quot;b" type="string"⟩x < "y"\n⟨/argument⟩'
    '⟨argument key="n" type="array"⟩[1,{"k": 2.50}]⟨/argument⟩⟨/call⟩'
)
CALLS = (
    ("get_weather", '{"city": "Oslo"}'),
    ("run", r"""{"a\"b": "x < \"y\"\n", "n": [1,{"k": 2.50}]}"""),
)
CALLED = Parsed("Hm <", "", CALLS[:1])
# Whether the model thinks, what it writes, and what the client should see.
REPLIES = {
    "a reply": (
        True,
        "Hm <⟨/think⟩⟨response⟩1 < 2 <⟨/response⟩⟨/message⟩",
        Parsed("Hm <", "1 < 2 <"),
    ),
    "no thought": (False, "Hi.⟨/response⟩⟨/message⟩", Parsed("", "Hi.")),
    "an empty thought": (True, "⟨/think⟩⟨response⟩Hi.⟨/response⟩⟨/message⟩", Parsed("", "Hi.")),
    "under a grammar": (True, 'Hm⟨/think⟩{"a": 1}', Parsed("Hm", '{"a": 1}')),
    "an unclosed thought": (True, "Hm⟨response⟩Hi.⟨/response⟩⟨/message⟩", Parsed("Hm", "Hi.")),
    "an unclosed reply": (True, "Hm⟨/think⟩⟨response⟩Hi.⟨/message⟩", Parsed("Hm", "Hi.")),
    "a call": (
        True,
        f"Hm <⟨/think⟩⟨response⟩⟨/response⟩⟨tools⟩{WEATHER}⟨/tools⟩⟨/message⟩",
        CALLED,
    ),
    "thought to tools": (True, f"Hm <⟨/think⟩⟨tools⟩{WEATHER}⟨/tools⟩⟨/message⟩", CALLED),
    "unclosed thought to tools": (True, f"Hm <⟨tools⟩{WEATHER}⟨/tools⟩⟨/message⟩", CALLED),
    "a blank line and a call with no arguments": (
        False,
        '\n⟨/response⟩⟨tools⟩⟨call tool="run" index="1"⟩⟨/call⟩⟨/tools⟩⟨/message⟩',
        Parsed("", "\n", (("run", "{}"),)),
    ),
    "words and two calls": (
        False,
        f"Wait.⟨/response⟩⟨tools⟩{WEATHER}{RUN}⟨/tools⟩⟨/message⟩",
        Parsed("", "Wait.", CALLS),
    ),
}


def joined(pieces):
    """`pieces` are (reasoning, content, [(index, name, part of the arguments)])."""
    reasoning, content, calls = "", "", {}
    for thought, words, parts in pieces:
        reasoning, content = reasoning + (thought or ""), content + (words or "")
        for index, name, arguments in parts:
            known = calls.get(index, ("", ""))
            calls[index] = (known[0] + (name or ""), known[1] + (arguments or ""))
    return Parsed(reasoning, content, tuple(calls.values()))


def streams(text, ids, ends, step):
    """Lists of (new text, new ids). Text trails its ids where a stop string holds it back."""
    count = len(ids)
    for cuts in [range(count + 1), *([0, cut, count] for cut in range(1, count, step))]:
        for lag in (0, 1, 5, 12):
            offsets = [max(ends[cut] - lag, 0) for cut in cuts[:-1]] + [len(text)]
            spans = zip(pairwise(offsets), pairwise(cuts), strict=True)
            yield [(text[a:b], ids[i:j]) for (a, b), (i, j) in spans]


def faults(parser, tokenizer, step):
    for name, (thinking, reply, expected) in REPLIES.items():
        text = xtml(reply)
        ids = tokenizer.encode(text)
        ends = [0, *accumulate(len(tokenizer.decode([id_])) for id_ in ids)]
        for tools in [TOOLS] if expected.calls else [TOOLS, None]:
            runs = [parser.stream(s, thinking, tools) for s in streams(text, ids, ends, step)]
            for got in map(joined, [parser.whole(text, ids, thinking, tools), *runs]):
                if got != expected:
                    yield f"{name}: {got}"

            for count, end in enumerate(ends):  # as `max_tokens` would cut it
                steps = [
                    (text[a:b], [id_])
                    for (a, b), id_ in zip(pairwise(ends), ids[:count], strict=False)
                ]
                whole = parser.whole(text[:end], ids[:count], thinking, tools)
                for got in map(joined, [whole, parser.stream(steps, thinking, tools)]):
                    if not all(map(str.startswith, expected[:2], got[:2])):
                        yield f"{name}, cut short: {got}"


if __name__ == "__main__":
    tokenizer = K3Tokenizer(MODEL)
    parser = import_module(f"tests.hosts.{sys.argv[1]}_host").Parser(tokenizer)
    found = sorted(set(faults(parser, tokenizer, int(sys.argv[2]))))
    print(*found, f"{len(REPLIES)} replies, {len(found)} faults", sep="\n")
