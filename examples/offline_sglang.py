"""Generate with SGLang's offline engine, twice, to show the second run resume from the cache.

    python examples/offline_sglang.py [MODEL] [--prompt TEXT]

With no MODEL it chats with the demo model. Another is given the raw prompt, or else token ids.
"""

import argparse
import os
from pathlib import Path

import sglang

DEMO = str(Path(__file__).resolve().parents[1] / "demo" / "model")
FACTS = "Alice lives in Oslo. David lives in Athens. " + "The morning was quiet. " * 20
CHAT = [{"role": "user", "content": f"{FACTS}Where does Alice live?"}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=DEMO, help="a folder or a hub name")
    parser.add_argument("--prompt", help="text, for a model that has a tokenizer")
    parser.add_argument("--trust-remote-code", action="store_true")
    args = parser.parse_args()
    if args.model == DEMO:  # a host's own K3, which would serve on a GPU, has no tokenizer for it
        os.environ.setdefault("K3_PLUGIN", "on")

    sampling = {"temperature": 0, "max_new_tokens": 12}
    with sglang.Engine(model_path=args.model, trust_remote_code=args.trust_remote_code) as engine:
        ids = list(range(200))
        if args.model == DEMO:
            sampling["stop"] = "<|close|>"
            tokenizer = engine.tokenizer_manager.tokenizer
            ids = tokenizer.apply_chat_template(CHAT, tokenize=True, thinking=False)
        prompt = {"prompt": args.prompt} if args.prompt else {"input_ids": ids}
        for run in ("cold", "warm"):
            result = engine.generate(**prompt, sampling_params=sampling)
            answer, info = result.get("text") or result["output_ids"], result["meta_info"]
            cached, total = info["cached_tokens"], info["prompt_tokens"]
            print(f"{run}: {cached} of {total} prompt tokens from the cache -> {answer}")


# SGLang's processes import this file again.
if __name__ == "__main__":
    main()
