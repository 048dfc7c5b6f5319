"""Each host's offline example chats with a checkpoint that it does not know by its path."""

import json
import re
import shutil

import pytest

from demo import MODEL, quiz
from tests.hosts.chat import user
from tests.hosts.process import run
from tests.pictures import content_part, encoded
from tests.reference_data import ROOT


@pytest.mark.exhaustive_with(host="sglang")
def test_a_file_of_conversations_runs_as_a_batch(host, tmp_path):
    reading, picture = quiz.reading(1, 200), quiz.picture(0)
    question = reading.questions[0]
    parts = [content_part(encoded(picture.image)), {"type": "text", "text": quiz.PICTURE_QUESTION}]
    begun = {"role": "assistant", "content": "Bob lives", "partial": True}
    continued = [*user("Alice lives in Oslo. Bob lives in Lima. Where does Bob live?"), begun]
    chats = (reading.messages(question), user(parts), continued)
    lines = [json.dumps({"messages": chat}) for chat in chats]
    file = tmp_path / "chats.jsonl"
    file.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")  # as Notepad saves it

    example, model = ROOT / f"examples/offline_{host}.py", shutil.copytree(MODEL, tmp_path / "copy")
    status, printed = run(host, example, model, "--conversations", file, imported=True)
    assert status == 0, printed
    results = re.findall(r"(\d+) of \d+ prompt .* -> (.*)", printed)
    cold, cold_colour, cold_rest, warm, warm_colour, warm_rest = results
    assert cold_rest[1] == warm_rest[1] == " in Lima."
    assert cold[1] == warm[1] == question.reply
    assert picture.colour in cold_colour[1] == warm_colour[1]
    assert int(cold[0]) == 0 < int(warm[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ({"messages": "Hello"}, "no list of messages"),
        ({"messages": user("Hello"), "tools": [quiz.WEATHER_TOOL]}, "calls no tools"),
    ],
)
def test_a_line_that_cannot_be_run_is_named(host, tmp_path, line, cause):
    (file := tmp_path / "chats.jsonl").write_text(f"\n{json.dumps(line)}")
    example = ROOT / f"examples/offline_{host}.py"
    status, printed = run(host, example, "--conversations", file, imported=True)
    assert status != 0
    assert re.search(f"Line 2 of .*{cause}", printed), printed
