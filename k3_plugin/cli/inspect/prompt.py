"""Turns a prompt into token ids, and into the text of each token."""

import codecs
from pathlib import Path

from k3_plugin.chat.vocabulary import RANKS_FILE, Vocabulary, holds_vocabulary
from k3_plugin.errors import K3Error


def tokenize(folder: Path, text: str) -> tuple[list[int], list[str]]:
    """The text is plain: the spelling of a chat marker stays text."""
    if not holds_vocabulary(folder):
        raise K3Error(f"{folder} has no {RANKS_FILE}. Fetch it, or give the prompt as --tokens.")
    vocabulary = Vocabulary.load(folder)
    tokens = vocabulary.encode(text)
    # A character may span several tokens, and is shown with the last of them.
    pieces = codecs.getincrementaldecoder("utf-8")(errors="replace")
    return tokens, [pieces.decode(part) for part in vocabulary.encoding.decode_tokens_bytes(tokens)]
