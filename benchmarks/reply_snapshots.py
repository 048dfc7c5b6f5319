"""Measures the share of vLLM's decoding time that goes into keeping the reply.

    python -m benchmarks.reply_snapshots [MODEL] [--tokens N]

It times the snapshots' bookkeeping and copies inside one run, as two runs differ by more than that.
"""

import argparse
import os
import time
from collections import Counter
from typing import Any

BLOCK_TOKENS = 5760  # K3's, on one rank
PROMPT = list(range(100, 164))
nanoseconds: Counter[str] = Counter()


def time_calls(owner: Any, name: str, label: str) -> None:
    original = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.perf_counter_ns()
        result = original(*args, **kwargs)
        nanoseconds[label] += time.perf_counter_ns() - started
        return result

    setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="demo/model")
    parser.add_argument("--tokens", type=int, default=1024)
    args = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.cpu import standalone_model_runner

    from k3_vllm.replies import ReplyKeeper

    time_calls(Scheduler, "schedule", "vLLM's scheduling")  # which the keeper's own includes
    for method in ("schedule", "step_has_run", "request_leaves"):
        time_calls(ReplyKeeper, method, "bookkeeping")
    time_calls(standalone_model_runner, "copy_kv_cache_blocks_inplace", "copies")
    llm = LLM(args.model, block_size=BLOCK_TOKENS, max_model_len=BLOCK_TOKENS)
    time_calls(llm, "generate", "all")
    for count in (192, args.tokens):  # the first run touches the blocks' memory
        nanoseconds.clear()
        sampling = SamplingParams(max_tokens=count, ignore_eos=True, temperature=0)
        llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    nanoseconds["bookkeeping"] -= nanoseconds["vLLM's scheduling"]
    for label in ("copies", "bookkeeping"):
        print(f"{label}: {nanoseconds[label] / nanoseconds['all']:.2%} of the decoding time")


if __name__ == "__main__":
    main()
