"""Gives each of SGLang's processes our tokenizer, image processor and chat routes."""

from typing import Any

from k3_plugin.chat.vocabulary import holds_kimi_linear_vocabulary, holds_vocabulary
from k3_plugin.checkpoint.folder import locate
from k3_sglang.compat import inputs as compat


def prepare_inputs(args: Any, role: str) -> None:
    def load_tokenizer(name: str, revision: str | None) -> Any:
        from k3_plugin.chat.tokenizer import K3Tokenizer

        folder = locate(name, revision, args.download_dir, weights=False)
        return K3Tokenizer(folder, name_or_path=name) if holds_vocabulary(folder) else None

    def build_image_processor(*arguments: Any, model_config: Any = None, **options: Any) -> Any:
        from k3_sglang.images import ImageProcessor

        # A scheduler wants one only for rotary positions, which K3 has none of.
        return ImageProcessor(*arguments, **options) if role == "tokenizer" else None

    compat.supply_tokenizer(load_tokenizer)
    compat.add_stop_tokens()
    compat.supply_processor(has_tokenizer=not args.skip_tokenizer_init)
    if role in ("tokenizer", "scheduler"):
        compat.skip_other_image_processors()
        compat.supply_image_processor(build_image_processor)
    if role == "tokenizer":
        from k3_sglang.compat.chat_routes import serve_chats

        serve_chats()


def prepare_kimi_linear_inputs(args: Any) -> None:
    """Supplies only the tokenizer. SGLang's own chat routes apply the checkpoint's template."""

    def load_tokenizer(name: str, revision: str | None) -> Any:
        from k3_plugin.chat.tokenizer import KimiLinearTokenizer

        folder = locate(name, revision, args.download_dir, weights=False)
        is_ours = holds_kimi_linear_vocabulary(folder)
        return KimiLinearTokenizer(folder, name_or_path=name) if is_ours else None

    compat.supply_tokenizer(load_tokenizer)
    compat.add_stop_tokens()
