"""Check the hosts, device, kernels and cache, and give remedies. Exits with 1 if a check fails.

K3_CACHE_DIR=/var/cache/k3 k3 doctor
"""

import argparse
import json
from dataclasses import asdict

from k3_plugin.cli.arguments import add_deterministic_argument
from k3_plugin.cli.reporting.checks import all_pass, lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_deterministic_argument(parser)


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cli.doctor.examine import examine

    checks = list(examine(args.deterministic))
    report = {"passed": all_pass(checks), "checks": list(map(asdict, checks))}
    print(json.dumps(report) if args.json else "\n".join(lines(checks)))
    return 0 if report["passed"] else 1
