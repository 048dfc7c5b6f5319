import os

import pytest

from tests.cache.servers import NO_AMBIENT_AWS
from tests.cache.world import Node


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path) as node:
        yield node


@pytest.fixture(autouse=True)
def no_ambient_aws(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in NO_AMBIENT_AWS.items():
        monkeypatch.setenv(name, value)
