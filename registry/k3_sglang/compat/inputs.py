"""Puts our tokenizer and image processor into SGLang, which has no light way to add either."""

from collections.abc import Callable
from typing import Any

from k3_plugin.hosts.reach import patches

_MANAGERS = ("sglang.srt.managers.tokenizer_manager", "sglang.srt.managers.scheduler")
_PROCESSOR_LOADERS = ("import_processors", "register_token_space_models")


@patches("sglang.srt.hf_transformers.tokenizer:_auto_tokenizer_from_pretrained")
def supply_tokenizer(ask_transformers: Any, load: Callable[[str, str | None], Any]) -> Any:
    """Tries `load(name, revision)` first. Where it returns None, transformers is asked."""

    def load_either(name: str, *args: Any, **options: Any) -> Any:
        ours = load(name, options.get("revision"))
        return ask_transformers(name, *args, **options) if ours is None else ours

    return load_either


@patches(
    "sglang.srt.hf_transformers.tokenizer:attach_additional_stop_token_ids",
    "sglang.srt.hf_transformers.processor:attach_additional_stop_token_ids",
)
def add_stop_tokens(attach: Any) -> Any:
    """Ends a reply at our tokenizer's other stop tokens too. SGLang's own list is fixed."""

    def attach_ours(tokenizer: Any) -> None:
        attach(tokenizer)
        if ids := getattr(tokenizer, "other_stop_ids", None):
            tokenizer.additional_stop_token_ids = ids

    return attach_ours


@patches("sglang.srt.hf_transformers.processor:_get_processor")
def supply_processor(_: Any, has_tokenizer: bool) -> Any:
    """Lets the tokenizer stand for the processor, where a model with images looks for it."""
    from sglang.srt.hf_transformers import tokenizer

    def load(name: str, revision: str | None = None, **options: Any) -> Any:
        trusted = options.get("trust_remote_code", False)
        if not has_tokenizer:
            return None
        return tokenizer.get_tokenizer(name, revision=revision, trust_remote_code=trusted)

    return load


@patches(*(f"{manager}:{loader}" for manager in _MANAGERS for loader in _PROCESSOR_LOADERS))
def skip_other_image_processors(_: Any) -> Any:
    return lambda *_, **__: None


@patches(*(f"{manager}:get_mm_processor" for manager in _MANAGERS))
def supply_image_processor(_: Any, build: Callable[..., Any]) -> Any:
    return build
