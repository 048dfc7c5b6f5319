"""Each host's offline example chats with a checkpoint that it does not know by its path."""

import json
import re
import shutil

from demo import MODEL, quiz
from tests.hosts.chat import user
from tests.hosts.process import run
from tests.pictures import content_part, encoded
from tests.reference_data import ROOT


def test_a_file_of_conversations_runs_as_a_batch(host, tmp_path):
    reading, picture = quiz.reading(1, 200), quiz.picture(0)
    question = reading.questions[0]
    parts = [content_part(encoded(picture.image)), {"type": "text", "text": quiz.PICTURE_QUESTION}]
    lines = [json.dumps({"messages": chat}) for chat in (reading.messages(question), user(parts))]
    file = tmp_path / "chats.jsonl"
    file.write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")  # as Notepad saves it

    example, model = ROOT / f"examples/offline_{host}.py", shutil.copytree(MODEL, tmp_path / "copy")
    status, printed = run(host, example, model, "--conversations", file, imported=True)
    assert status == 0, printed
    cold, cold_colour, warm, warm_colour = re.findall(r"(\d+) of \d+ prompt .* -> (.*)", printed)
    assert cold[1] == warm[1] == question.reply
    assert picture.colour in cold_colour[1] == warm_colour[1]
    assert int(cold[0]) == 0 < int(warm[0])
