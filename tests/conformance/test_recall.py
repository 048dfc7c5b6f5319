"""The demo model's answers depend on its cache, so they show that a restore is right."""

import numpy as np
import pytest

from demo import MODEL, quiz
from k3_plugin.cache.format.record import HEADER_BYTES, Sealer, parse_header
from k3_plugin.chat.vocabulary import Vocabulary
from k3_plugin.chat.xtml import render
from tests.hosts.chat import ChatServer, as_released
from tests.hosts.process import run


@pytest.fixture
def server(host, tmp_path):
    """Remote code is trusted here, as launch guides for K3 say, and not in test_chat.py."""
    model = as_released(tmp_path / "model")
    options = {"env": {"K3_CACHE_RAM": "0"}, "flags": ["--trust-remote-code"]}
    with ChatServer(host, model, tmp_path / "cache", **options) as server:
        yield server


def zero_every_record(folder):
    """The checksums are made anew, as the cache would otherwise refuse the records."""
    for path in folder.rglob("*.k3c"):
        record = np.fromfile(path, np.uint8)
        header, _, _ = parse_header(record.tobytes())
        record[HEADER_BYTES:] = 0
        Sealer(None).seal(record, header)
        record.tofile(path)


@pytest.mark.parametrize("documents", [10, pytest.param(40, marks=pytest.mark.exhaustive)])
@pytest.mark.exhaustive_with(host="vllm")
def test_recall_survives_a_restore_and_not_a_damaged_one(server, documents):
    """Each answer lies over 1,000 tokens before its question."""
    readings = [quiz.reading(seed, 1500) for seed in range(100, 100 + documents)]
    asked = [(reading, reading.questions[number % 3]) for number, reading in enumerate(readings)]
    vocabulary = Vocabulary.load(MODEL)
    for reading, question in asked:
        assert len(vocabulary.encode(reading.document.split(question.answer, 1)[1])) > 1000

    prompts = [vocabulary.encode_segments(render(r.messages(q), thinking=False)) for r, q in asked]
    # In SGLang a prompt that ends on a page has no snapshot that it can use itself.
    asked = [pair for pair, prompt in zip(asked, prompts, strict=True) if len(prompt) % 64]

    def score(restored):
        server.api.evict()
        right = 0
        for reading, question in asked:
            reply = server.chat(reading.messages(question), thinking=False, max_tokens=16)
            assert (reply.cached > 1300) == restored
            right += question.is_answered_by(reply.content)
        return right / len(asked)

    cold = score(restored=False)
    assert cold >= 0.9
    for prompt in (prompt for prompt in prompts if len(prompt) % 64):
        server.wait_until_stored(prompt)
    warm = score(restored=True)
    zero_every_record(server.folder)
    damaged = score(restored=True)
    print(f"of {len(asked)}: {cold:.0%} cold, {warm:.0%} restored, {damaged:.0%} damaged")
    assert warm == cold
    assert damaged < 0.3


@pytest.mark.vllm
def test_the_readmes_first_command():
    status, output = run("vllm", "-m", "demo", imported=True)
    assert status == 0, output
    before, after = output.split("Killed it")
    assert before.count("(right)") == after.count("(right)") == before.count(" 0 of 2,") == 3
    assert " 0 of " not in after
    assert "tokens were restored from disk" in after
