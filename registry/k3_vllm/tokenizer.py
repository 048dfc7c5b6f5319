"""Loads our tokenizer for vLLM, which asks for it by the name of our tokenizer mode."""

from typing import Any

from vllm.tokenizers.hf import get_cached_tokenizer

from k3_plugin.chat.tokenizer import K3Tokenizer
from k3_plugin.checkpoint.folder import locate


class Loader:
    @staticmethod
    def from_pretrained(
        name: str,
        revision: str | None = None,
        download_dir: str | None = None,
        token: str | bool | None = None,
        truncation_side: str = "left",
        **_: Any,
    ) -> K3Tokenizer:
        folder = locate(name, revision, download_dir, token, weights=False)
        return get_cached_tokenizer(
            K3Tokenizer(folder, name_or_path=str(name), truncation_side=truncation_side)
        )
