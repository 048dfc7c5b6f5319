"""Offers a vocabulary and its chat format as a transformers tokenizer, which both hosts expect."""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar

from transformers import AddedToken, PreTrainedTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from k3_plugin.chat.efforts import DEFAULT_EFFORT
from k3_plugin.chat.segments import END_OF_MESSAGE, MEDIA_PAD
from k3_plugin.chat.vocabulary import (
    K3_MARKERS,
    KIMI_LINEAR_END,
    RANKS_FILE,
    SETTINGS_FILE,
    TokenLimit,
    Vocabulary,
)
from k3_plugin.chat.xtml import render
from k3_plugin.checkpoint.folder import CHAT_TEMPLATE, read_json

# transformers names a token by a printable stand-in for each of its bytes.
_SPELLING = {byte: ord(char) for byte, char in bytes_to_unicode().items()}
_BYTES = {char: byte for byte, char in _SPELLING.items()}
_CHAT_OPTIONS = (
    "thinking",
    "thinking_effort",
    "tool_choice",
    "response_format",
    "image_prompts",
    "continue_final_message",
)


class _Tiktoken(PreTrainedTokenizer):
    end_marker: ClassVar[str]
    required_markers: ClassVar[Sequence[str]]

    # xgrammar recognises a tiktoken vocabulary by this file's name.
    vocab_files_names: ClassVar = {"vocab_file": RANKS_FILE}
    model_input_names: ClassVar = ["input_ids", "attention_mask"]

    # Asked whenever a call brings no limit of its own. A host's adapter may set it.
    default_limit: Callable[[], TokenLimit | None] = staticmethod(lambda: None)

    def __init__(self, folder: Path, **options: Any) -> None:
        self.vocabulary = Vocabulary.load(folder, self.required_markers)
        self.model = self.vocabulary.encoding  # SGLang reads a token's bytes from here
        self._names = [
            self.model.decode_single_token_bytes(id_).decode("latin-1").translate(_SPELLING)
            for id_ in range(len(self.vocabulary))
        ]
        self._ids = {name: id_ for id_, name in enumerate(self._names)}
        settings = read_json(folder / SETTINGS_FILE)
        added = {
            int(id_): AddedToken(
                token["content"], special=bool(token.get("special")), normalized=False
            )
            for id_, token in settings["added_tokens_decoder"].items()
        }
        super().__init__(
            added_tokens_decoder=added,
            # The settings name [EOS]. A grammar would force that, but the model ends with this.
            eos_token=self.end_marker,
            **{role: settings.get(role) for role in ("bos_token", "pad_token", "unk_token")},
            extra_special_tokens=[token.content for token in added.values() if token.special],
            special_tokens_pattern="none",
            clean_up_tokenization_spaces=False,
            **options,
        )
        # The model should not write [EOS], but if it does, the reply is over.
        self.other_stop_ids = {id_ for id_, token in added.items() if token.content == "[EOS]"}
        self.all_special_ids_set = frozenset(self.all_special_ids)

    @property
    def vocab_size(self) -> int:
        return len(self._names)

    def get_vocab(self) -> dict[str, int]:
        return dict(self._ids)

    def encode(self, text: Any, *args: Any, add_special_tokens: bool = True, **options: Any) -> Any:
        """Tokenises a raw prompt, which may spell out markers. It gets no BOS token."""
        if isinstance(text, str) and not args and not options:
            return self.vocabulary.encode(text, markers=True, limit=self.default_limit())
        return super().encode(text, *args, add_special_tokens=add_special_tokens, **options)

    def tokenize(self, text: str, **_: Any) -> list[str]:
        return [self._names[id_] for id_ in self.encode(text)]

    def convert_tokens_to_string(self, tokens: Sequence[str]) -> str:
        return "".join(tokens).translate(_BYTES).encode("latin-1").decode(errors="replace")

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._ids.get(token, self.unk_token_id)

    def _convert_id_to_token(self, index: int) -> str | None:
        return self._names[index] if 0 <= index < len(self._names) else None

    def _decode(self, token_ids: Any, skip_special_tokens: bool = False, **_: Any) -> str:
        """Decodes with no spaces around markers, because the parsers match them exactly."""
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        skipped = self.all_special_ids_set if skip_special_tokens else ()
        return self.vocabulary.decode([id_ for id_ in ids if id_ not in skipped])


class K3Tokenizer(_Tiktoken):
    end_marker, required_markers = END_OF_MESSAGE, K3_MARKERS

    def apply_chat_template(
        self,
        conversation: Sequence[Any],
        tools: Sequence[Any] | None = None,
        *,
        tokenize: bool = False,
        add_generation_prompt: bool = True,
        token_limit: TokenLimit | None = None,
        **options: Any,
    ) -> Any:
        """Turns a chat into a prompt, with the options that Moonshot's tokenizer takes.

        Hosts also pass options that are meant for Jinja templates. Those are ignored.
        """
        if not isinstance(token_limit, TokenLimit):  # a client's chat_template_kwargs land here too
            token_limit = self.default_limit()
        chosen: dict[str, Any] = {"thinking_effort": DEFAULT_EFFORT}
        chosen |= {name: options[name] for name in _CHAT_OPTIONS if options.get(name) is not None}
        segments = render(
            conversation,
            tools,
            add_generation_prompt=add_generation_prompt,
            # A marker, so that no text in the chat can take an image's place.
            image_slot=MEDIA_PAD,
            **chosen,
        )
        if not tokenize:
            return "".join(segment.text for segment in segments)
        ids = self.vocabulary.encode_segments(segments, token_limit)
        return {"input_ids": ids} if options.get("return_dict") else ids


class KimiLinearTokenizer(_Tiktoken):
    """Stands in for the release's `tokenization_kimi.py`, which transformers 5 cannot import.

    A chat goes through the checkpoint's own Jinja template.
    """

    end_marker, required_markers = KIMI_LINEAR_END, (KIMI_LINEAR_END,)

    def __init__(self, folder: Path, **options: Any) -> None:
        template = read_json(folder / SETTINGS_FILE).get("chat_template")
        if (path := folder / CHAT_TEMPLATE).exists():
            template = path.read_text("utf-8-sig")
        super().__init__(folder, chat_template=template, **options)

    def apply_chat_template(self, conversation: Any, tools: Any = None, **options: Any) -> Any:
        in_order = json.loads(json.dumps(tools, sort_keys=True))  # as the model was trained
        return super().apply_chat_template(conversation, in_order, **options)
