"""One suite for both hosts. An engine takes long to start, so a module's tests share it."""

import pytest

HOSTS = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("vllm", "sglang")]


@pytest.fixture(scope="session", params=HOSTS)
def host(request):
    return request.param
