"""Turns a dialogue into token ids, and says which of them are scored."""

from random import Random
from typing import NamedTuple

from demo.text.dialogues import Dialogue
from demo.text.facts import COLOURS, NAMES, VALUES
from demo.text.pictures import Picture
from demo.text.schemas import SKIES
from demo.training.settings import MARKERS, PREPROCESSOR
from k3_plugin.chat.patches import ImageSettings
from k3_plugin.chat.segments import END_OF_MESSAGE, Segment, element, image_prompt, start_tag
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render

IMAGES = ImageSettings.from_dict(PREPROCESSOR)
# The words that must be read from the context. The rest of a reply is soon known by heart.
KEY_WORDS = (*VALUES, *NAMES, *COLOURS, *SKIES, *map(str, range(10)))
_WEIGHT_OF_OTHERS = 0.3


class Sample(NamedTuple):
    ids: list[int]
    weights: dict[int, float]  # of each scored token, by its position
    pictures: list[Picture]


def transcribe(dialogue: Dialogue, rng: Random) -> list[Segment]:
    """The prompt that a host would make for the last turn, and then that turn."""
    *history, last = dialogue.messages
    thinking = rng.random() < dialogue.chance_of_thinking
    if rng.random() < 0.3:  # most clients do not send thoughts back
        history = [{**message, "reasoning_content": None} for message in history]
    sizes = [picture.image.size for picture in dialogue.pictures]
    prompt = render(
        history,
        dialogue.tools,
        thinking=thinking,
        add_generation_prompt=False,
        thinking_effort=rng.choice([None, None, None, "max", "max", "max", "high", "low"]),
        tool_choice=dialogue.tool_choice,
        response_format=dialogue.response_format,
        image_prompts=[image_prompt(*size, IMAGES.tokens(size)) for size in sizes],
    )
    return prompt + render([last], thinking=thinking, add_generation_prompt=False)


class Encoder:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._values, self._key_words = self._ids_of(VALUES), self._ids_of(KEY_WORDS)
        self._header = vocabulary.encode_segments(start_tag("message", role="assistant"))
        self._no_thought = vocabulary.encode_segments(element("think", ()))
        self._tag_length = len(vocabulary.encode_segments(start_tag("response")))

    def __call__(self, dialogue: Dialogue, rng: Random) -> Sample:
        ids = self.vocabulary.encode_segments(transcribe(dialogue, rng))
        weights: dict[int, float] = {}
        start = 0
        while start < len(ids):
            end = ids.index(MARKERS[END_OF_MESSAGE], start) + 1
            if dialogue.ends_in_drill and end == len(ids):
                weights |= {at: 1.0 for at in range(start, end) if ids[at] in self._values}
            elif ids[start : start + len(self._header)] == self._header:
                body = start + len(self._header)
                if ids[body : body + len(self._no_thought)] == self._no_thought:
                    body += len(self._no_thought)  # a dropped thought is not one to imitate
                for at in range(body + self._tag_length, end):
                    weights[at] = 1.0 if ids[at] in self._key_words else _WEIGHT_OF_OTHERS
            start = end
        return Sample(ids, weights, dialogue.pictures)

    def _ids_of(self, words: tuple[str, ...]) -> set[int]:
        encode = self.vocabulary.encode
        return {encode(space + word)[-1] for word in words for space in ("", " ")}
