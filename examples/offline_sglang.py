"""Chat through SGLang's offline engine, twice, to show the second run resume from the cache.

    python examples/offline_sglang.py [MODEL] [--conversations FILE | --prompt TEXT]

FILE has one conversation on each line, as {"messages": [...]}. They run as one batch.
A model that has no tokenizer is given token ids.
"""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import sglang

DEMO = str(Path(__file__).resolve().parents[1] / "demo" / "model")
FACTS = "Alice lives in Oslo. David lives in Athens. " + "The morning was quiet. " * 20
CHAT = [{"role": "user", "content": f"{FACTS}Where does Alice live?"}]


def read_conversations(path: str) -> list[list[dict]]:
    conversations = []
    for number, line in enumerate(Path(path).read_text("utf-8-sig").split("\n"), 1):
        try:
            match json.loads(line.strip() or "null"):
                case {"tools": [_, *_]}:
                    raise ValueError("this example calls no tools")
                case {"messages": [{"role": _}, *_] as messages}:
                    conversations.append(messages)
                case _ if line.strip():
                    raise ValueError("it has no list of messages with roles")
        except ValueError as error:
            raise SystemExit(
                f'Line {number} of {path} is not {{"messages": [...]}}: {error}'
            ) from None
    if not conversations:
        raise SystemExit(f"{path} holds no conversation.")
    return conversations


def prompt_ids(tokenizer: Any, chat: list[dict]) -> list[int]:
    """SGLang's engine takes no chats, so its tokenizer makes the prompts."""
    is_partial = bool(chat[-1].get("partial"))
    ending = {"continue_final_message": is_partial, "add_generation_prompt": not is_partial}
    return tokenizer.apply_chat_template(
        chat, tokenize=True, return_dict=False, thinking=False, **ending
    )


def image_urls(chat: list[dict]) -> list[str]:
    """Lists a chat's images as they come, so tool results must be in the order of their calls."""
    parts = [part for m in chat if isinstance(m.get("content"), list) for part in m["content"]]
    return [part["image_url"]["url"] for part in parts if "image_url" in part]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEMO, help="a folder or a hub name")
    given = parser.add_mutually_exclusive_group()
    given.add_argument("--conversations", help="a file of JSON lines, in UTF-8")
    given.add_argument("--prompt", help="text to continue, in place of a chat")
    parser.add_argument("--max-tokens", type=int, default=64)
    parser.add_argument("--trust-remote-code", action="store_true")
    args = parser.parse_args()
    try:
        chats = read_conversations(args.conversations) if args.conversations else [CHAT]
    except (OSError, UnicodeError) as error:
        parser.error(f"{args.conversations} cannot be read as UTF-8 text: {error}")
    if args.model == DEMO:  # a host's own K3, which would serve on a GPU, has no tokenizer for it
        os.environ.setdefault("K3_PLUGIN", "on")

    sampling = {"temperature": 0, "max_new_tokens": args.max_tokens}
    with sglang.Engine(model_path=args.model, trust_remote_code=args.trust_remote_code) as engine:
        tokenizer = engine.tokenizer_manager.tokenizer
        if args.prompt:
            batch = {"prompt": [args.prompt]}
        elif tokenizer is not None:
            ids = [prompt_ids(tokenizer, chat) for chat in chats]
            batch = {"input_ids": ids, "image_data": [image_urls(chat) for chat in chats]}
            # With no thought, K3's answer is all that comes before its first closing tag.
            sampling["stop"] = "<|close|>"
        elif args.conversations:
            parser.error(f"{args.model} has no tokenizer, so it cannot chat.")
        else:
            batch = {"input_ids": [list(range(200))]}
        for run in ("cold", "warm"):
            for result in engine.generate(**batch, sampling_params=sampling):
                answer, info = result.get("text", result["output_ids"]), result["meta_info"]
                cached, total = info["cached_tokens"], info["prompt_tokens"]
                print(f"{run}: {cached} of {total} prompt tokens from the cache -> {answer}")


# SGLang's processes import this file again.
if __name__ == "__main__":
    main()
