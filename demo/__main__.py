"""Asks the demo model about long documents, kills the server, starts another, and asks again."""

import argparse
import logging
import tempfile
import textwrap
import time
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import openai

from demo import MODEL, quiz
from k3_plugin.cache.admin.explain import explain
from k3_plugin.cache.format.arrays import PAGE_TOKENS
from k3_plugin.cache.metrics import Metrics
from k3_plugin.cache.settings import CacheSettings
from k3_plugin.cache.transfer.store import Store
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from k3_plugin.hosts.launch import HOSTS, REPORT_CACHE_HITS, Server, find_host
from k3_plugin.serving.cache_identity import describe_checkpoint

DOCUMENTS, DOCUMENT_TOKENS = 3, 2000
# A host's own K3, which would serve on a GPU, has no tokenizer for the demo model.
_SETTINGS = {"K3_PLUGIN": "on", "K3_PROJECTIONS": "exact", "VLLM_BATCH_INVARIANT": "0"}


class Answer(NamedTuple):
    text: str
    prompt_tokens: int
    restored_tokens: int
    seconds: float  # to the first token


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m demo", description=__doc__)
    parser.add_argument("--host", choices=HOSTS, default="vllm")
    host = parser.parse_args().host

    warm_up, *readings = (quiz.reading(seed, DOCUMENT_TOKENS) for seed in range(DOCUMENTS + 1))
    print(f"A toy K3 reads {DOCUMENTS} documents that it has never seen. One begins:\n")
    print(textwrap.indent(textwrap.fill(readings[0].document[:300] + " ...", 88), "    "))

    runs = []
    with tempfile.TemporaryDirectory() as cache:
        for step in ("Starting {} with an empty cache", "Killed it. Starting {} again"):
            print(f"\n{step.format(host)}, which takes about half a minute.", flush=True)
            variables = _SETTINGS | {"K3_CACHE_DIR": cache}
            with Server(find_host(host), MODEL, variables, [REPORT_CACHE_HITS[host]]) as server:
                server.wait_until_ready()
                direct = openai.DefaultHttpxClient(trust_env=False)
                client = openai.OpenAI(
                    base_url=f"{server.url}/v1", api_key="none", http_client=direct
                )
                ask(client, warm_up)  # a server's first request is slow for other reasons
                runs.append([show(reading, ask(client, reading)) for reading in readings])
                wait_until_stored(Path(cache), readings)

    cold, warm = (sum(answer.seconds for answer in run) * 1000 for run in runs)
    restored = sum(answer.restored_tokens for answer in runs[1])
    print(f"\n{restored:,} tokens were restored from disk, and not computed again.")
    print(
        f"The first tokens took {warm:.0f} ms, against {cold:.0f} ms: {cold - warm:.0f} ms saved."
    )


def messages_about(reading: quiz.Reading) -> Any:
    """The question is on the document's first fact, which is the farthest from it."""
    return reading.messages(reading.questions[0])


def ask(client: openai.OpenAI, reading: quiz.Reading) -> Answer:
    text, seconds, start = "", 0.0, time.perf_counter()
    for chunk in client.chat.completions.create(
        model=str(MODEL),
        messages=messages_about(reading),
        reasoning_effort="none",
        temperature=0,
        max_completion_tokens=40,
        stream=True,
        stream_options={"include_usage": True},
    ):
        text += "".join(choice.delta.content or "" for choice in chunk.choices)
        if text and not seconds:
            seconds = time.perf_counter() - start
    assert chunk.usage
    details = chunk.usage.prompt_tokens_details
    return Answer(
        text, chunk.usage.prompt_tokens, details.cached_tokens or 0 if details else 0, seconds
    )


def show(reading: quiz.Reading, answer: Answer) -> Answer:
    question = reading.questions[0]
    verdict = "right" if question.is_answered_by(answer.text) else f"wrong: {question.answer}"
    print(f"\n    Q: {question.text}\n    A: {answer.text} ({verdict})")
    print(
        f"       {answer.restored_tokens:,} of {answer.prompt_tokens:,} prompt tokens restored, "
        f"first token after {answer.seconds * 1000:.0f} ms"
    )
    return answer


def wait_until_stored(cache: Path, readings: list[quiz.Reading]) -> None:
    """Records are written behind the answers."""
    model, vocabulary = describe_checkpoint(MODEL, cache, "bfloat16"), Vocabulary.load(MODEL)
    store = Store(CacheSettings(cache), *model, Metrics(logging.getLogger()))
    deadline = time.monotonic() + 30
    with closing(store):
        for reading in readings:
            ids = vocabulary.encode_segments(render(messages_about(reading), thinking=False))
            while explain(store, ids, None).restored_tokens < len(ids) - PAGE_TOKENS:
                if time.monotonic() > deadline:
                    return
                time.sleep(0.05)


if __name__ == "__main__":
    main()
