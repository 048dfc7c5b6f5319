"""Finds the place of each image in a prompt's token ids."""

from collections.abc import Sequence

from k3_plugin.chat.patches import Size
from k3_plugin.chat.segments import IMAGE_PLACEHOLDER, image_prompt
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.errors import RequestError


def frame_images(
    ids: Sequence[int], sizes: Sequence[Size], pad: int, vocabulary: Vocabulary | None
) -> list[int]:
    """Wraps each image's place in the prompt with the markers that state the image's size.

    The token `pad` marks such a place. One that is already wrapped is left alone. Without a
    vocabulary the markers cannot be written, so the places are only counted.
    """
    ids = list(ids)
    if vocabulary and pad not in ids:  # only a raw prompt, as a chat has a pad for each image
        ids = _substitute(ids, vocabulary.encode(IMAGE_PLACEHOLDER), pad)
    if (places := ids.count(pad)) != len(sizes):
        raise RequestError(
            f"The request has {len(sizes)} image(s), but its prompt has {places} place(s) for "
            f"one. Mark each with <|media_pad|>, which is token {pad}."
        )
    if vocabulary is None:
        return ids

    framed: list[int] = []
    remaining, opener = iter(sizes), vocabulary.marker_ids.get("<|media_content|>")
    for id_ in ids:
        size = next(remaining) if id_ == pad else None
        if size and framed[-1:] != [opener]:
            framed += vocabulary.encode(image_prompt(*size), markers=True)
        else:
            framed.append(id_)
    return framed


def _substitute(ids: list[int], old: list[int], new: int) -> list[int]:
    result: list[int] = []
    for id_ in ids:
        result.append(id_)
        if id_ == old[-1] and result[-len(old) :] == old:
            result[-len(old) :] = [new]
    return result
