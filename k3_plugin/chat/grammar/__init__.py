"""Writes the grammar that holds a reply to a request's tools and response format.

It is a *structural tag*, the grammar format of xgrammar, which both hosts use. It allows a reply
only as the encoder would write it, so that the reply is the same tokens when it is sent back.
"""

import re
from collections.abc import Iterable, Iterator

from k3_plugin.chat.fields import Json
from k3_plugin.chat.grammar import values
from k3_plugin.chat.grammar.shapes import Shape, Shapes
from k3_plugin.chat.grammar.values import either, free_text, literal, regex, sequence
from k3_plugin.chat.request import Chat
from k3_plugin.chat.segments import CLOSE, OPEN, SEP, escape
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.errors import RequestError

_ANY_OBJECT: Json = {"type": "object"}
_NO_ARGUMENTS: Json = {"type": "object", "properties": {}}


def reply_grammar(
    chat: Chat,
    vocabulary: Vocabulary,
    *,
    with_thought: bool,
    all_strict: bool = False,
    most_spaces: int | None = None,
) -> Json | None:
    """Returns None if nothing binds the reply, or if the host should enforce the format itself.

    Without `with_thought` the grammar starts after the thought, where the host then turns it on.
    `most_spaces` limits each run of white space between the parts of a JSON value.
    """
    if not (chat.choice.declared or chat.response_format):
        return None
    try:
        reply = _Writer(vocabulary, all_strict, most_spaces).reply(chat, with_thought)
    except RecursionError:
        raise RequestError("A schema's references are nested too deeply. Flatten it.") from None
    except RequestError:
        raise
    except (ValueError, TypeError, AttributeError, LookupError, OverflowError, re.error) as error:
        raise RequestError(f"A schema in the request is not valid JSON Schema: {error}") from None
    return reply and {"type": "structural_tag", "format": reply}


class _Writer:
    def __init__(self, vocabulary: Vocabulary, all_strict: bool, most_spaces: int | None) -> None:
        self.marker_ids = vocabulary.marker_ids
        self.all_strict = all_strict
        self.most_spaces = most_spaces
        self.shapes = Shapes()

    def reply(self, chat: Chat, with_thought: bool) -> Json | None:
        choice, end = chat.choice, self.end("response")
        ways = []
        if chat.response_format and not choice.forced:
            schema = chat.response_format.get("json_schema", {}).get("schema", _ANY_OBJECT)
            if not (shapes := self.shapes.of([Shapes.root(schema)])):
                raise RequestError("No value meets the schema in response_format.")
            ways.append(sequence(self.json_value(shapes), end))
            if self.shapes.ignores_a_rule:
                return None  # the host may have another backend that knows the rule
        elif not choice.forced:
            # A model that wants a forbidden tool would otherwise say nothing at all.
            must_speak = not (choice.allowed or chat.has_begun_answer)
            ways.append(sequence(free_text(int(must_speak)), end))
        if choice.allowed:
            call = either(list(self.calls(choice.allowed)))
            calls = {"type": "plus", "content": call} if choice.parallel else call
            # Free text would let an answer escape its format, as long as a call might follow.
            words = [] if chat.response_format else [free_text()]
            ways.append(sequence(*words, end, self.start("tools"), calls, self.end("tools")))

        opening = [self.start("response")] if chat.opens_thought else []
        if chat.opens_thought and with_thought:
            opening = [free_text(), self.end("think"), *opening]
        return sequence(*opening, either(ways), self.end("message"))

    def calls(self, functions: dict[str, Json]) -> Iterator[Json]:
        """The tools that are not strict share one grammar, which compiles faster."""
        loose = [name for name, f in functions.items() if not (self.all_strict or f.get("strict"))]
        if loose:
            yield self.call(loose, _ANY_OBJECT)
        for name, function in functions.items():
            if name not in loose:
                yield self.call([name], function.get("parameters", _NO_ARGUMENTS))

    def call(self, names: list[str], schema: Json) -> Json:
        objects = [s for s in self.shapes.of([Shapes.root(schema)]) if s.type == "object"]
        if not objects:
            raise RequestError(f"No object meets the parameters of the tool {names[0]}.")
        name = either([literal(f' tool="{escape(name)}" index="') for name in names])
        start = self.start("call", name, regex('[1-9][0-9]{0,3}"'))
        return sequence(start, either([self.arguments(s) for s in objects]), self.end("call"))

    def arguments(self, shape: Shape) -> Json:
        """Takes the required arguments in the schema's order, and the others anywhere."""
        by_key = {key: list(self.argument(shape, key)) for key in shape.keys}
        free = [way for key, ways in by_key.items() if key not in shape.required for way in ways]
        if shape.takes_other_keys():
            free += self.argument(shape, None)
        between = [{"type": "star", "content": either(free)}] if free else []
        needed = [either(ways) for key, ways in by_key.items() if key in shape.required]
        elements = [*between, *(element for one in needed for element in (one, *between))]
        return sequence(*elements) if elements else literal("")

    def argument(self, owner: Shape, key: str | None) -> Iterator[Json]:
        """Yields the argument's element for each type that it may have."""
        shapes = self.shapes.of(owner.schemas_of(key))
        name = regex(_other_than(map(escape, owner.keys))) if key is None else literal(escape(key))
        for family in dict.fromkeys(shape.family for shape in shapes):
            alike = [shape for shape in shapes if shape.family == family]
            if family == "string":
                value = either([values.raw_string(shape) for shape in alike])
            else:
                value = self.json_value(alike)
            start = self.start("argument", literal(' key="'), name, literal(f'" type="{family}"'))
            yield sequence(start, value, self.end("argument"))

    def json_value(self, shapes: list[Shape]) -> Json:
        return values.json_value(shapes, self.shapes) | {"max_whitespace_cnt": self.most_spaces}

    def start(self, name: str, *attributes: Json) -> Json:
        return sequence(self.marker(OPEN), literal(name), *attributes, self.marker(SEP))

    def end(self, name: str) -> Json:
        return sequence(self.marker(CLOSE), literal(name), self.marker(SEP))

    def marker(self, spelling: str) -> Json:
        return {"type": "token", "token": self.marker_ids[spelling]}


def _other_than(keys: Iterable[str], is_start: bool = True) -> str:
    """Writes a pattern for any key but these. A declared key must not escape its own schema."""
    keys = list(keys)
    firsts = sorted({key[0] for key in keys if key})
    ways = [f'[^"<{"".join(map(_quoted, firsts))}][^"<]*']
    for first in firsts:
        rests = [key[1:] for key in keys if key.startswith(first)]
        ways.append(_quoted(first) + _other_than(rests, is_start=False))
    return f"({'|'.join(ways)})" + ("" if is_start or "" in keys else "?")


def _quoted(character: str) -> str:
    return (
        f"\\x{ord(character):02x}"
        if re.fullmatch(r"(?a)[^\w\x80-\U0010ffff]", character)
        else character
    )
