"""Checks that a server's answer does not depend on how it came to be computed.

Each way is compared with a cold run: the same prompt, sent alone and with nothing cached.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean
from uuid import uuid4

from k3_plugin.cli.probing.layerwise import last_logits
from k3_plugin.cli.probing.server import Server, ServerError
from k3_plugin.cli.reporting.checks import Check
from k3_plugin.cli.reporting.text import progress
from k3_plugin.cli.verify.completions import Completion, complete
from k3_plugin.errors import K3Error
from k3_plugin.model.source import Source

NEW_TOKENS = 8
_SHORTEST = 32
_SHARES_OF_LENGTH = (1, 0.71, 0.37)
_BYTE_TOKENS = 256  # every vocabulary has these

Logprobs = Sequence[Mapping[int, float]]


class ServingChecks:
    def __init__(self, server: Server, length: int | None, tolerance: float, exact: bool) -> None:
        """With `exact`, as in the deterministic mode, the server's answers must all be equal."""
        # SGLang keeps a few positions of the context back.
        room = (server.context or math.inf) - 3 * NEW_TOKENS
        length = length or int(min(700, room))
        if not _SHORTEST <= length <= room:
            raise K3Error(f"--length must be from {_SHORTEST} to {room} for this server's context.")
        rng = random.Random(0)
        self.server, self.tolerance, self.exact = server, tolerance, exact
        self.prompts = [
            rng.choices(range(_BYTE_TOKENS), k=int(length * share)) for share in _SHARES_OF_LENGTH
        ]
        self.cold: list[Completion] = []
        self._salts = [uuid4().hex for _ in self.prompts]

    def run(self) -> Iterator[Check]:
        ways = (self._cold, self._warm, self._chunked, self._decode, self._batched)
        for way in progress(ways, "server"):
            name = way.__name__.removeprefix("_")
            try:
                check = way()
            except ServerError as error:
                check = Check(f"server {name}", "failed", str(error), "See the server's log.")
            yield check
            if name == "cold" and check.status == "failed":
                return

    def compare_with_checkpoint(self, source: Source) -> Check:
        """Computes one answer here too, since a server can be consistent and still be wrong."""
        remedy = "Check that it has these weights, this config, and the same K3_PROJECTIONS."
        answer = self.cold[-1]
        tokens = self.prompts[-1] + answer.tokens[:-1]
        if max(*tokens, *map(max, answer.logprobs)) >= source.config.vocab_size:
            return Check("server weights", "failed", "it has a larger vocabulary", remedy)
        rows = last_logits(source, tokens, NEW_TOKENS).log_softmax(-1).tolist()
        moved = _distance(answer.logprobs, [dict(enumerate(row)) for row in rows])
        return self._judge("weights", "running the checkpoint here in float32", [moved], remedy)

    def _judge(self, name: str, what: str, distances: Sequence[float], remedy: str) -> Check:
        allowed = 0 if self.exact and name != "weights" else self.tolerance
        detail = f"{what} gives unrelated or non-finite scores"
        if (worst := max(distances)) < math.inf:
            detail = f"{what} moves log-probabilities by {worst:.2g}; {allowed:g} is allowed"
        if worst > allowed:
            return Check(f"server {name}", "failed", detail, remedy)
        return Check(f"server {name}", "ok", detail)

    def _ask(self, prompt: list[int], salt: str = "", count: int = NEW_TOKENS) -> Completion:
        return complete(self.server, prompt, count, salt or uuid4().hex)

    def _from_cold(self, answers: Sequence[Completion]) -> list[float]:
        return [_apart(answer, cold) for answer, cold in zip(answers, self.cold, strict=True)]

    def _cold(self) -> Check:
        self.cold = list(map(self._ask, self.prompts, self._salts))
        again = [self._ask(prompt) for prompt in self.prompts]
        remedy = "A request may be inheriting another's KDA state."
        if any(answer.cached for answer in self.cold + again):
            remedy = "Something between here and the engine drops cache_salt."
            return Check("server cold", "failed", "a new salt still hit the cache", remedy)
        return self._judge("cold", "a second cold run", self._from_cold(again), remedy)

    def _warm(self) -> Check:
        # Some prompts hit only from their third request.
        rounds = [list(map(self._ask, self.prompts, self._salts)) for _ in range(2)]
        distances = [distance for answers in rounds for distance in self._from_cold(answers)]
        remedy = "The prefix cache restores a wrong state. Turn it off until that is mended."
        check = self._judge("warm", "a cache hit", distances, remedy)
        return _if_resumed(check, rounds[0] + rounds[1])

    def _chunked(self) -> Check:
        answers = []
        for prompt in self.prompts:
            salt = uuid4().hex
            for end in (1, len(prompt) // 3, 2 * len(prompt) // 3):
                self._ask(prompt[:end], salt, count=1)
            answers.append(self._ask(prompt, salt))
        remedy = "A prefill that resumes loses part of the KDA state or its convolution history."
        check = self._judge("chunked", "prefilling in pieces", self._from_cold(answers), remedy)
        return _if_resumed(check, answers)

    def _decode(self) -> Check:
        distances = []
        for prompt, cold in zip(self.prompts, self.cold, strict=True):
            steps = (1, 4, NEW_TOKENS - 1)
            prefilled = [self._ask(prompt + cold.tokens[:n], count=1).logprobs[0] for n in steps]
            distances.append(_distance(prefilled, [cold.logprobs[n] for n in steps]))
        remedy = "Prefill and decode disagree, perhaps on the layout of the KDA state."
        return self._judge("decode", "prefilling what was decoded", distances, remedy)

    def _batched(self) -> Check:
        # The short prompts are decoding by the time that the long ones are prefilled.
        mates = [self.prompts[0][:1], self.prompts[0][:7]]
        with ThreadPoolExecutor(len(mates) + len(self.prompts)) as clients:
            others = [clients.submit(self._ask, mate, count=2 * NEW_TOKENS) for mate in mates]
            distances = self._from_cold(list(clients.map(self._ask, self.prompts)))
        for mate, other in zip(mates, others, strict=True):
            distances.append(_apart(other.result(), self._ask(mate, count=2 * NEW_TOKENS)))
        remedy = "Requests in one batch affect each other."
        return self._judge("batched", "sending requests together", distances, remedy)


def _distance(ours: Logprobs, theirs: Logprobs) -> float:
    """Averages the differences, over the tokens that both list at the same position."""
    differences: list[float] = []
    for one, other in zip(ours, theirs, strict=True):
        if not (shared := one.keys() & other.keys()):
            return math.inf
        differences += [abs(one[token] - other[token]) for token in shared]
    return mean if math.isfinite(mean := fmean(differences)) else math.inf


def _apart(one: Completion, other: Completion) -> float:
    """Compares two answers up to their first different token, after which the texts differ."""
    pairs = enumerate(zip(one.tokens, other.tokens, strict=True))
    end = next((n + 1 for n, (a, b) in pairs if a != b), len(one.tokens))
    return _distance(one.logprobs[:end], other.logprobs[:end])


def _if_resumed(check: Check, answers: Sequence[Completion]) -> Check:
    """Turns a pass into a warning if nothing came from the cache, as it then proves nothing."""
    if check.status == "failed" or any(answer.cached for answer in answers):
        return check
    remedy = "Turn prefix caching on, or raise --length past the server's block size."
    if all(answer.cached is None for answer in answers):
        remedy = f"vLLM reports hits only with --enable-prompt-tokens-details. Or: {remedy}"
    return Check(check.name, "warning", "the answers agree, but no cache hit was reported", remedy)
