"""Chat through vLLM's offline engine, twice, to show the second run resume from the cache.

    python examples/offline_vllm.py [MODEL] [--conversations FILE | --prompt TEXT]

FILE has one conversation on each line, as {"messages": [...]}. They run as one batch.
A model that has no tokenizer is given token ids.
"""

import argparse
import json
import os
from pathlib import Path

from vllm import LLM, SamplingParams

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

    llm = LLM(args.model, trust_remote_code=args.trust_remote_code)
    has_tokenizer = not llm.model_config.skip_tokenizer_init
    if args.conversations and not has_tokenizer:
        parser.error(f"{args.model} has no tokenizer, so it cannot chat.")
    sampling = SamplingParams(temperature=0, max_tokens=args.max_tokens)
    # With no thought, K3's answer is all that comes before its first closing tag.
    to_the_answer = SamplingParams(
        temperature=0,
        max_tokens=args.max_tokens,
        stop="<|close|>",
        spaces_between_special_tokens=False,
    )
    for run in ("cold", "warm"):
        if args.prompt or not has_tokenizer:
            prompt = args.prompt or {"prompt_token_ids": list(range(200))}
            results = llm.generate(prompt, sampling, use_tqdm=False)
        else:
            options = {"chat_template_kwargs": {"thinking": False}, "use_tqdm": False}
            results = llm.chat(chats, to_the_answer, **options)
        for result in results:
            answer = result.outputs[0].text if has_tokenizer else list(result.outputs[0].token_ids)
            cached, total = result.num_cached_tokens, len(result.prompt_token_ids)
            print(f"{run}: {cached} of {total} prompt tokens from the cache -> {answer}")


if __name__ == "__main__":
    main()
