import pytest

from demo import MODEL as DEMO
from k3_plugin.chat.tokenizer import K3Tokenizer
from tests.reference_data import reference_file


@pytest.fixture(scope="session", params=["demo", "released"])
def folder(request):
    return DEMO if request.param == "demo" else reference_file("kimi-k3/tiktoken.model").parent


@pytest.fixture(scope="session")
def tokenizer(folder):
    return K3Tokenizer(folder)
