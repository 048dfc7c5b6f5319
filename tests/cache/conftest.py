import pytest

from tests.cache.world import Node


@pytest.fixture
def node(tmp_path):
    with Node(tmp_path) as node:
        yield node
