"""Builds the segments of a prompt in XTML, which is K3's chat format.

XTML is like XML, but its tags are made of markers: special tokens such as `<|open|>`. A segment is
one marker or one run of text. Each is tokenised alone, so a client's text never becomes a marker.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

OPEN, CLOSE, SEP, END_OF_MESSAGE = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
MEDIA_PAD = "<|media_pad|>"
# Ordinary text to the tokenizer. It stands for an image whose size is not yet known.
IMAGE_PLACEHOLDER = "<|kimi_image_placeholder|>"

_CUT_TAG = re.compile(r"<\|(?:open|close)\|>[a-z]*\Z")


class Segment(NamedTuple):
    text: str
    is_marker: bool = False


def escape(attribute: str) -> str:
    return attribute.replace("&", "&amp;").replace('"', "&quot;")


def unescape(attribute: str) -> str:
    return attribute.replace("&quot;", '"').replace("&amp;", "&")


def start_tag(name: str, /, **attributes: object) -> Iterator[Segment]:
    yield Segment(OPEN, True)
    yield Segment(name)
    for key, value in attributes.items():
        yield from map(Segment, (f" {key}", '="', escape(str(value)), '"'))
    yield Segment(SEP, True)


def element(name: str, body: Iterable[Segment], /, **attributes: object) -> Iterator[Segment]:
    yield from start_tag(name, **attributes)
    yield from body
    yield from (Segment(CLOSE, True), Segment(name), Segment(SEP, True))


def turn(body: Iterable[Segment], /, **attributes: object) -> Iterator[Segment]:
    yield from element("message", body, **attributes)
    yield Segment(END_OF_MESSAGE, True)


def image_prompt(width: int, height: int, pads: int = 1) -> str:
    """Writes the markers that stand for an image. The size is the one before any resizing."""
    return f"<|media_begin|>image {width}x{height}<|media_content|>{MEDIA_PAD * pads}<|media_end|>"


def without_cut_tag(output: str) -> str:
    """Drops an unfinished tag from the end of a reply that ran out of tokens."""
    return _CUT_TAG.sub("", output)
