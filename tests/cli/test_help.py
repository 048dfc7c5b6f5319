import io
import shlex
import subprocess
import sys

import pytest

from k3_plugin import cli
from tests.checkpoints import TINY

LIST_IMPORTS = """
import sys
before = set(sys.modules)
from k3_plugin.cli import main
try:
    main(["--help"])
finally:
    print(*{name.split(".")[0] for name in set(sys.modules) - before})
"""


def test_help_imports_only_the_standard_library():
    done = subprocess.run([sys.executable, "-c", LIST_IMPORTS], capture_output=True, text=True)
    assert done.returncode == 0
    assert set(done.stdout.splitlines()[-1].split()) - sys.stdlib_module_names == {"k3_plugin"}
    assert all(words.split()[0] in done.stdout for words in cli.COMMANDS)


def assert_parses(example):
    words = shlex.split(example)
    cli._parser().parse_args(words[words.index("k3") + 1 :])


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_each_help_has_examples_that_parse(k3, command):
    status, text = k3(*command.split(), "--help", as_json=False)
    examples = text.partition("example:\n")[2].splitlines()
    assert status == 0
    assert "--json" in text
    assert examples
    for example in examples:
        assert f"k3 {command}" in example
        assert_parses(example)


def test_a_terminal_that_has_only_ascii(monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert cli.main(["plan", str(TINY), "--memory", "1GB"]) == 0
    out.seek(0)
    assert "vllm: 1 ? 4,096 tokens fits" in out.read()
