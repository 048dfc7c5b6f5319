"""Trains the demo model from nothing: python -m demo.train"""

import argparse
import time
from pathlib import Path

import torch

from demo import MODEL
from demo.training.curriculum import STEPS
from demo.training.export import export
from demo.training.trainer import Trainer, learn_vocabulary

_REPORT_EVERY = 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=MODEL, help="the checkpoint's folder")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--state", type=Path, help="a file to save progress in, and resume from")
    parser.add_argument("--stop-at", type=int, default=STEPS, help="export after this step")
    args = parser.parse_args()

    # More threads would change the order of sums, and so the weights.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    ranks = learn_vocabulary(args.seed)
    trainer = Trainer(ranks, args.seed)
    if args.state and args.state.exists():
        trainer.resume(args.state)

    while (left := min(args.stop_at, STEPS) - trainer.step) > 0:
        started = time.process_time()
        steps = [trainer.advance() for _ in range(min(left, _REPORT_EVERY))]
        loss, tokens, key_words, right = map(sum, zip(*steps, strict=True))
        print(
            f"step {trainer.step} of {STEPS}: loss {loss / len(steps):.4f}, "
            f"{right / key_words:.1%} of key words right, "
            f"{tokens:,} tokens in {time.process_time() - started:.1f} CPU seconds",
            flush=True,
        )
        if args.state:
            trainer.save(args.state)
    export(args.out, trainer.weights.tensors(), ranks)


if __name__ == "__main__":
    main()
