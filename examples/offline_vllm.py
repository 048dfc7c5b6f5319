"""Generate with vLLM's offline engine, twice, to show the second run resume from the cache.

    python examples/offline_vllm.py [MODEL] [--prompt TEXT]

The default model is a tiny K3 with random weights and no tokenizer, so it answers in token ids.
"""

import argparse
from pathlib import Path

from vllm import LLM, SamplingParams

TINY_K3 = Path(__file__).resolve().parents[1] / "tests" / "fixtures" / "tiny-k3-wide"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default=str(TINY_K3), help="a folder or a hub name")
    parser.add_argument("--prompt", help="text, for a model that has a tokenizer")
    parser.add_argument("--trust-remote-code", action="store_true")
    args = parser.parse_args()

    llm = LLM(args.model, trust_remote_code=args.trust_remote_code)
    prompt = args.prompt or {"prompt_token_ids": list(range(200))}
    for run in ("cold", "warm"):
        (result,) = llm.generate(
            prompt, SamplingParams(temperature=0, max_tokens=12), use_tqdm=False
        )
        answer = result.outputs[0].text or list(result.outputs[0].token_ids)
        cached, total = result.num_cached_tokens, len(result.prompt_token_ids)
        print(f"{run}: {cached} of {total} prompt tokens from the cache -> {answer}")


if __name__ == "__main__":
    main()
