"""Generate with vLLM's offline engine, twice, to show the second run resume from the cache.

    python examples/offline_vllm.py [MODEL] [--prompt TEXT]

With no MODEL it chats with the demo model. Another is given the raw prompt, or else token ids.
"""

import argparse
import os
from pathlib import Path

from vllm import LLM, SamplingParams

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

    llm = LLM(args.model, trust_remote_code=args.trust_remote_code)
    ids, sampling = list(range(200)), SamplingParams(temperature=0, max_tokens=12)
    if args.model == DEMO:
        sampling = SamplingParams(temperature=0, max_tokens=12, stop="<|close|>")
        ids = llm.get_tokenizer().apply_chat_template(CHAT, tokenize=True, thinking=False)
    prompt = args.prompt or {"prompt_token_ids": ids}
    for run in ("cold", "warm"):
        (result,) = llm.generate(prompt, sampling, use_tqdm=False)
        answer = result.outputs[0].text or list(result.outputs[0].token_ids)
        cached, total = result.num_cached_tokens, len(result.prompt_token_ids)
        print(f"{run}: {cached} of {total} prompt tokens from the cache -> {answer}")


if __name__ == "__main__":
    main()
