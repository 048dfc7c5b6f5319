"""Loads our tokenizers for vLLM, which asks for each by the name of a tokenizer mode."""

from typing import Any, ClassVar

from vllm.tokenizers.hf import get_cached_tokenizer

from k3_plugin.chat.tokenizer import K3Tokenizer, KimiLinearTokenizer
from k3_plugin.checkpoint.folder import locate


class Loader:
    tokenizer: ClassVar[type[K3Tokenizer | KimiLinearTokenizer]] = K3Tokenizer

    @classmethod
    def from_pretrained(
        cls,
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
        truncation_side: str = "left",
        **_: Any,
    ) -> Any:
        folder = locate(name, revision, download_dir, token, weights=False)
        return get_cached_tokenizer(
            cls.tokenizer(folder, name_or_path=str(name), truncation_side=truncation_side)
        )


class KimiLinearLoader(Loader):
    tokenizer = KimiLinearTokenizer
