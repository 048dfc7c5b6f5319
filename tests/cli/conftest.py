import json
import os

import pytest

from k3_plugin.cli import main


@pytest.fixture(autouse=True)
def _plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("K3_") and not name.startswith("K3_TEST_"):
            monkeypatch.delenv(name)
    monkeypatch.delenv("VLLM_BATCH_INVARIANT", raising=False)


@pytest.fixture
def k3(capsys):
    """Gives the exit status and the JSON, or the message where there is none."""

    def run(*arguments, as_json=True):
        try:
            status = main([*map(str, arguments), *["--json"] * as_json])
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, (json.loads(out) if as_json else out) if out else err

    return run
