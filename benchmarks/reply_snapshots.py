"""Measures the share of vLLM's decoding time that goes into keeping the reply.

    python -m benchmarks.reply_snapshots [MODEL] [--tokens N]

It times the snapshots' bookkeeping and copies inside one run, as two runs differ by more than that.
The clock is the CPU time of the thread that decodes.
With K3_CACHE_DIR set, it also times the copies that hand the reply to the tiers.
"""

import argparse
import os
import time
from collections import Counter
from typing import Any

BLOCK_TOKENS = 5760  # K3's, on one rank
PROMPT = list(range(100, 164))
UNTIMED = 8  # tokens, during which the weights are read in
nanoseconds: Counter[str] = Counter()


def time_calls(owner: Any, name: str, label: str) -> None:
    original = getattr(owner, name)

    def timed(*args: Any, **kwargs: Any) -> Any:
        started = time.thread_time_ns()
        result = original(*args, **kwargs)
        nanoseconds[label] += time.thread_time_ns() - started
        return result

    setattr(owner, name, timed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="demo/model")
    parser.add_argument("--tokens", type=int, default=1024, help="timed; a multiple of 64")
    args = parser.parse_args()

    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.worker.cpu import standalone_model_runner

    from k3_vllm.offload.worker import WorkerSide
    from k3_vllm.replies import ReplyKeeper

    time_calls(Scheduler, "schedule", "vLLM's scheduling")  # which the keeper's own includes
    for method in ("schedule", "step_has_run", "request_leaves"):
        time_calls(ReplyKeeper, method, "bookkeeping")
    time_calls(standalone_model_runner, "copy_kv_cache_blocks_inplace", "copies")
    time_calls(WorkerSide, "wait_for_save", "copies for the tiers")
    options = {"block_size": BLOCK_TOKENS, "max_model_len": BLOCK_TOKENS, "max_num_seqs": 1}
    engine = LLM(args.model, skip_tokenizer_init=True, **options).llm_engine
    time_calls(engine, "step", "all")

    sampling = SamplingParams(max_tokens=UNTIMED + args.tokens, ignore_eos=True, temperature=0)
    engine.add_request("reply", {"prompt_token_ids": PROMPT}, sampling)
    written = 0
    while written < UNTIMED:
        written = sum(len(output.outputs[0].token_ids) for output in engine.step())
    nanoseconds.clear()
    while engine.has_unfinished_requests():
        engine.step()
    engine.step()  # which hands the reply to the tiers

    nanoseconds["bookkeeping"] -= nanoseconds["vLLM's scheduling"]
    print(f"{nanoseconds['all'] / args.tokens / 1e6:.1f} ms a token")
    for label in ("copies", "bookkeeping", "copies for the tiers"):
        spent = nanoseconds[label]
        print(f"{label}: {spent / 1e6:.1f} ms, {spent / nanoseconds['all']:.2%} of the time")


if __name__ == "__main__":
    main()
