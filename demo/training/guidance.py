"""Two early losses that point the way to look-up.

Without them the model lingers at answering with any value of the right kind.
"""

from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

from demo.text.facts import NAMES, VALUES
from demo.text.schemas import SKIES
from k3_plugin.chat.vocabulary import Vocabulary

_OWNERS = (*((name,) for name in NAMES), ("I", "My", "my", "me", "You", "Your", "user"))
OWNER_COUNT = len(_OWNERS)
_REACH = 16  # tokens after a name
_GUIDED_HEADS = 2


class Guidance:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._owner_of = _classes(vocabulary, _OWNERS)
        self._value_of = _classes(vocabulary, ((value,) for value in (*VALUES, *SKIES)))

    def owner_loss(self, ids: Tensor, real: Tensor, guesses: Tensor) -> Tensor:
        """`guesses`, read from the MLA layer's input, must tell who was last named."""
        owners, positions = self._owner_of[ids], torch.arange(len(ids))
        last = torch.where((owners >= 0) | ~real, positions, 0).cummax(0).values
        near = (last < positions) & (positions <= last + _REACH)
        return F.cross_entropy(guesses, owners[last].where(near, -1), ignore_index=-1)

    def attention_losses(self, ids: Tensor, scored: Tensor, attention: Tensor) -> Tensor:
        """Before one sequence repeats a value, some heads must attend to where it was given."""
        values = self._value_of[ids]
        wanted = values[scored + 1, None]
        sources = (values == wanted) & (wanted >= 0) & (torch.arange(len(ids)) <= scored[:, None])
        repeats = sources.any(1)
        found = (attention[repeats, :_GUIDED_HEADS] * sources[repeats, None]).sum(-1)
        return -(found + 1e-6).log().mean(1)


def _classes(vocabulary: Vocabulary, groups: Iterable[tuple[str, ...]]) -> Tensor:
    """Each token's group, or -1."""
    classes = torch.full((len(vocabulary),), -1)
    for number, words in enumerate(groups):
        for text in (space + word for word in words for space in ("", " ")):
            if len(ids := vocabulary.encode(text)) == 1:
                classes[ids] = number
    return classes
