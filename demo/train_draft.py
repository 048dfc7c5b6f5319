"""Trains the demo model's DSpark draft from nothing: python -m demo.train_draft"""

import argparse
import time
from pathlib import Path
from statistics import mean

import torch

from demo import DRAFT
from demo.drafting.trainer import STEPS, DraftTrainer

_REPORT_EVERY = 50


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=DRAFT, help="the checkpoint's folder")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    # More threads would change the order of sums, and so the weights.
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    trainer = DraftTrainer(args.seed)
    while (left := STEPS - trainer.step) > 0:
        loss = mean(trainer.advance() for _ in range(min(left, _REPORT_EVERY)))
        spent = f"{time.process_time():.0f} CPU seconds"
        print(f"step {trainer.step} of {STEPS}: loss {loss:.4f}, after {spent}", flush=True)
    trainer.export(args.out)


if __name__ == "__main__":
    main()
