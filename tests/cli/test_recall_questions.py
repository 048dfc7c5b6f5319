"""The questions and their scoring. `test_servers.py` puts them to real servers."""

import pytest

from k3_plugin import K3Error
from k3_plugin.cli.eval_recall import documents
from k3_plugin.cli.eval_recall.conversation import Conversation, Question, position_of
from k3_plugin.cli.eval_recall.question_file import read_questions

DOCUMENT = 'Zoë has 007, "a cat";\n\nand in the very end, a dog'
QUOTED = '"' + DOCUMENT.replace('"', '""') + '"'
WANTED = [
    Conversation(DOCUMENT, [Question("Who?", "Zoë", 0), Question("Price?", "1.50", None)]),
    Conversation("", [Question("Two and two?", "4", None)]),
]
JSONL = (
    '{"document": DOC, "question": "Who?", "answer": "Zo\\u00eb"}\n'
    '{"question": "Two and two?", "answer": 4, "document": null, "id": [1]}\n'
    '{"Answer": 1.50, "QUESTION": "Price?", "document": DOC}\n'
).replace("DOC", '"Zoë has 007, \\"a cat\\";\\n\\nand in the very end, a dog"')


def csv_text(d=",", header=("document", "question", "answer"), gap=""):
    rows = [header, (QUOTED, "Who?", "Zoë"), ("", "Two and two?", "4"), (QUOTED, "Price?", "1.50")]
    return "".join(f"{d.join(row)}\n{gap}" for row in rows)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
@pytest.mark.parametrize(
    "text",
    [
        JSONL,
        "\n" + JSONL.replace("}\n", "}\n \n"),
        f"[{','.join(JSONL.splitlines())}]",
        "\n[\n" + ",\n".join(JSONL.splitlines()).replace('{"', '{\n  "') + "\n]\n",
        csv_text(),
        csv_text(";"),
        csv_text("\t"),
        csv_text(", "),
        csv_text(header=(" Document", "QUESTION ", '"Answer"')),
        csv_text(";", gap="\n;;\n"),
        "sep=;\nOur questions;;\n\n" + csv_text(";").rstrip(),
    ],
    ids=range(11),
)
def test_files_as_people_save_them(tmp_path, text, encoding, newline):
    (path := tmp_path / "questions.txt").write_text(text, encoding, newline=newline)
    assert read_questions(path, turns=3) == WANTED


def test_a_long_document_and_many_questions(tmp_path):
    document = "word " * 50_000 + "middle" + " word" * 50_000
    (path := tmp_path / "q.csv").write_text(
        "question,answer,document\n" + f"Q,middle,{document}\n" * 5
    )
    conversations = read_questions(path, turns=2)
    assert [len(conversation.questions) for conversation in conversations] == [2, 2, 1]
    assert conversations[0] == Conversation(document, [Question("Q", "middle", 50)] * 2)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n", "holds no questions"),
        (b"question,answer\n", "holds no questions"),
        (b"\nWho?,Zoe\n", "line 2: no header"),
        (b"question,answer,Answer\nA,B,C\n", "line 1: answer is given twice"),
        (b"context,question,answer\nA,B,C\n", "line 1: context would not be sent"),
        (b'question,answer\n"A\nB",C\n\nHow many?,1,234\n', "line 5: it has 3 fields"),
        (b"question,answer\nA;B\n", "line 2: it has 1 fields"),
        (b'question,answer\nA,B\n"C,D\nE,F\n', "line 3: its quotes do not pair up"),
        (b"question,answer\nA,\n", "line 2: it has no answer"),
        (b"question,answer\nWho?,Zo\xeb\n", "line 2: it is not UTF-8"),
        (b'{"question": "A", "answer": "B"}\n{"question": "A",\n', "line 2: it is not JSON"),
        (b'{"question": "A", "answer": "B"}\n["A", "B"]', "line 2: it must be one object"),
        (b'// ours\n[{"question": "A", "answer": "B"}]', "line 1: .* JSON would start with"),
        (b"[]", "holds no questions"),
        (b'[{"question": "A", "answer": "B"}, ["A", "B"]]', "item 2: it must be one object"),
        (b'[{"question": "A", "answer": "B"},\n{"question": "A"}]', "item 2: it has no answer"),
        (b'[\n{"question": "A", "answer": "B"}\n{"question": "A"}]', "line 3: it is not JSON"),
        (b'{"question": "\\ud800", "answer": "B"}', "line 1: its question holds half"),
        (b'{"question": "A", "answer": ["B"]}', "line 1: its answer must be text"),
        (b'{"question": "A", "answer": "B", "answer": "C"}', "line 1: answer is given twice"),
    ],
)
def test_an_ambiguous_file_gets_its_line_and_cause(tmp_path, content, cause):
    (path := tmp_path / "questions").write_bytes(content)
    with pytest.raises(K3Error, match=cause):
        read_questions(path, turns=3)


@pytest.mark.parametrize(
    ("answer", "reply", "right"),
    [
        ("417", "It is **417**.", True),
        ("417", "It is 4170.", False),
        ("417", "It is 1,417.", False),
        ("417", "It is 417.5.", False),
        ("417", "It is 0.417.", False),
        ("123456", "123,456", True),
        ("New  York.", "in NEW\nYORK, I think", True),
        ("red", "She is bored.", False),
        ("北京", "首都是北京市。", True),
        ("C++ (v2)", "c++ (v2)", True),
        ("a.c", "abc", False),
    ],
)
def test_scoring(answer, reply, right):
    assert (position_of(answer, reply) is not None) == right


def test_built_in_documents_hold_each_answer_once_at_its_depth():
    conversations = list(documents.conversations(5000, 20_000, turns=3))
    for document, questions, _ in conversations:
        assert len(document) == pytest.approx(20_000, rel=0.01)
        for text, answer, depth in questions:
            statement = f"T{text.removeprefix('What is t')[:-1]} is now {answer}."
            assert document.count(answer) == document.count(statement[:-8]) == 1
            assert 100 * document.index(statement) / len(document) == pytest.approx(depth, abs=3)
    asked = {(turn, q.depth) for c in conversations for turn, q in enumerate(c.questions)}
    assert len(asked) == 3 * 5
