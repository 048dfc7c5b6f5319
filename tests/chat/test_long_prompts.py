"""A prompt that cannot fit costs no more work than one that just fits."""

import pytest

from k3_plugin.chat.vocabulary import TokenLimit
from k3_plugin.errors import RequestError
from tests.chat.test_requests import HELLO

K3_CONTEXT = 2**20
PIECE = 400_000  # the characters that are tokenised at once
NUMBERS = " ".join(map(str, range(200_000)))  # 1.3 MB, with no two pieces alike


@pytest.fixture
def work(tokenizer, monkeypatch):
    """The number of tokens that each call to tiktoken gave."""
    counts, encoding = [], tokenizer.vocabulary.encoding

    def counted(encode):
        def count(*args, **kwargs):
            ids = encode(*args, **kwargs)
            counts.append(len(ids))
            return ids

        return count

    for name in ("encode", "encode_ordinary"):
        monkeypatch.setattr(encoding, name, counted(getattr(encoding, name)))
    return counts


def refuse(tokenizer, text):
    messages = [{"role": "user", "content": text}]
    with pytest.raises(RequestError, match="maximum context length is 1048576 tokens"):
        tokenizer.apply_chat_template(messages, tokenize=True, token_limit=TokenLimit(K3_CONTEXT))


def test_31_mb_of_words_are_refused_without_tokenising(tokenizer, work):
    refuse(tokenizer, NUMBERS * 24)
    assert not work


def test_31_mb_with_no_spaces_are_refused_after_one_context_of_tokens(tokenizer, work):
    refuse(tokenizer, NUMBERS.replace(" ", "") * 28)
    assert sum(work) <= K3_CONTEXT + PIECE


@pytest.mark.parametrize("unit", ["the ", "<|end_of_msg|>", " \n\t", "漢字，", "a\ud800", "é. 1"])
def test_a_prompt_that_just_fits_is_never_refused(tokenizer, unit):
    text = unit * (3 * PIECE // len(unit))
    whole = tokenizer.vocabulary.encode(text, markers=True)
    assert tokenizer.vocabulary.encode(text, True, TokenLimit(len(whole))) == whole


def test_one_character_repeated_is_tokenised_once(tokenizer, work):
    refuse(tokenizer, "a" * 31_000_000)
    assert sum(work) < 25_000


def test_a_limit_never_changes_the_ids_that_are_used(tokenizer):
    encode = tokenizer.vocabulary.encode
    whole = encode(NUMBERS)
    assert encode(NUMBERS, limit=TokenLimit(len(whole))) == whole
    # The host refuses this one itself, and can give its exact length.
    assert encode(NUMBERS, limit=TokenLimit(len(whole) - 1)) == whole
    first, last = (encode(NUMBERS, limit=TokenLimit(200_000, keep)) for keep in ("first", "last"))
    assert (first, last) == (whole[: len(first)], whole[-len(last) :])
    assert all(200_000 < len(kept) < len(whole) for kept in (first, last))


def test_a_client_cannot_set_the_limit(tokenizer):
    plain = tokenizer.apply_chat_template(HELLO, tokenize=True)
    assert tokenizer.apply_chat_template(HELLO, tokenize=True, token_limit=[1, "last"]) == plain
