"""Check a checkpoint, this device's kernels on it, and a server. Exits with 1 if a check fails.

k3 verify /models/Kimi-K3 --output before.json
k3 verify /models/Kimi-K3 --against before.json
k3 verify --url http://localhost:8000
"""

import argparse
import json
from contextlib import closing
from pathlib import Path

from k3_plugin.cli import arguments
from k3_plugin.cli.reporting.checks import lines
from k3_plugin.errors import K3Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", nargs="?", help="the checkpoint's folder or hub name")
    parser.add_argument("--output", type=arguments.output_file, help="the report's JSON file")
    parser.add_argument("--against", type=Path, help="an earlier report to compare with")
    arguments.add_server_arguments(parser, required=False)
    arguments.add_deterministic_argument(parser)
    parser.add_argument("--length", type=arguments.count, help="of a prompt (default: 700 tokens)")
    tolerance = "for the server's log-probabilities (default: 0.1; use 0.001 for a float32 server)"
    parser.add_argument("--tolerance", type=arguments.amount, default=0.1, help=tolerance)


def run(args: argparse.Namespace) -> int:
    if not args.model and (args.against or not args.url):
        raise K3Error(f"Name a checkpoint{' for --against' if args.against else ', or a --url'}.")

    from k3_plugin.checkpoint.folder import locate_readable
    from k3_plugin.cli.probing.server import Server
    from k3_plugin.cli.verify.earlier import EarlierReport
    from k3_plugin.cli.verify.report import Report

    earlier = args.against and EarlierReport.read(args.against)
    report = Report(args.deterministic)
    if args.url:  # first, as it takes seconds where the layers may take hours
        with closing(Server(args.url, args.served_model_name)) as server:
            report.check_server(server, args.length, args.tolerance)
    if args.model:
        report.check_checkpoint(locate_readable(args.model), earlier)
    result = report.as_dict()
    print(json.dumps(result) if args.json else "\n".join(lines(report.checks)))
    if args.output:
        args.output.write_text(json.dumps(result) + "\n")
    return 0 if result["passed"] else 1
