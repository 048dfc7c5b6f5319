"""One suite for both hosts. An engine takes long to start, so a module's tests share it."""

import pytest

from tests.hosts.chat import ChatServer, as_released

HOSTS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")]


@pytest.fixture(scope="session", params=HOSTS)
def host(request):
    return request.param


@pytest.fixture(scope="session")
def chat_server(host, tmp_path_factory):
    """One long-lived server of the demo model, started as a user would start it."""
    folder = tmp_path_factory.mktemp("chat")
    with ChatServer(host, as_released(folder / "model"), folder / "cache") as server:
        yield server
