"""Check the hosts, device, kernels and cache, and give remedies. Exits with 1 if a check fails.

K3_CACHE_DIR=/var/cache/k3 k3 doctor
"""

import argparse
import json
import os
from dataclasses import asdict

from k3_plugin.cli.reporting.checks import all_pass, lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--deterministic",
        action="store_true",
        default=os.environ.get("VLLM_BATCH_INVARIANT") == "1",
        help="check the deterministic mode (default: on with VLLM_BATCH_INVARIANT=1)",
    )


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cli.doctor.examine import examine

    checks = list(examine(args.deterministic))
    report = {"passed": all_pass(checks), "checks": list(map(asdict, checks))}
    print(json.dumps(report) if args.json else "\n".join(lines(checks)))
    return 0 if report["passed"] else 1
