"""SGLang has no registry of tokenizers, and finds an image processor by importing all of them."""

from collections.abc import Callable
from typing import Any

from k3_sglang.compat.hooks import replace


def supply_tokenizer(load: Callable[[str, str | None], Any]) -> None:
    """`load` takes a name and a revision. Where it returns None, transformers is asked."""
    from sglang.srt.hf_transformers import tokenizer

    ask_transformers = tokenizer._auto_tokenizer_from_pretrained

    def load_either(name: str, *args: Any, **options: Any) -> Any:
        ours = load(name, options.get("revision"))
        return ask_transformers(name, *args, **options) if ours is None else ours

    replace(tokenizer, "_auto_tokenizer_from_pretrained", load_either)


def supply_processor(has_tokenizer: bool) -> None:
    """A model that sees gets its tokenizer from a processor, for which the tokenizer can stand."""
    from sglang.srt.hf_transformers import processor, tokenizer

    def load(name: str, revision: str | None = None, **options: Any) -> Any:
        trusted = options.get("trust_remote_code", False)
        if not has_tokenizer:
            return None
        return tokenizer.get_tokenizer(name, revision=revision, trust_remote_code=trusted)

    replace(processor, "_get_processor", load)


def supply_image_processor(manager: Any, build: Callable[..., Any]) -> None:
    """`manager` is the module of the tokenizer manager or of the scheduler."""
    replace(manager, "import_processors", lambda *_, **__: None)
    replace(manager, "register_token_space_models", lambda: None)
    replace(manager, "get_mm_processor", build)


def before_grammar(check: Callable[[str], None]) -> None:
    """Only a chat passes through the tokenizer's checks, but any route may carry a JSON schema."""
    from sglang.srt.sampling.sampling_params import SamplingParams

    verify = SamplingParams.verify

    def check_and_verify(params: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(params.json_schema, str):
            check(params.json_schema)
        return verify(params, *args, **kwargs)

    replace(SamplingParams, "verify", check_and_verify)
