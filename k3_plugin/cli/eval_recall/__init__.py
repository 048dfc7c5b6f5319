"""Test a server's recall of details, cold and warm. Exits with 1 if it is below --min-recall.

k3 eval recall --url http://localhost:8000 --lengths 4000 64000 --output recall.html
k3 eval recall --url http://localhost:8000 --questions questions.csv
"""

import argparse
import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

from k3_plugin.cli.arguments import add_server_arguments, amount, count, output_file
from k3_plugin.cli.eval_recall.conversation import DEPTHS
from k3_plugin.cli.reporting.text import progress
from k3_plugin.errors import K3Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_server_arguments(parser, required=True)
    source = parser.add_mutually_exclusive_group()
    lengths = "of the built-in documents (default: those of 1000 4000 16000 that fit)"
    source.add_argument("--lengths", nargs="+", type=count, metavar="TOKENS", help=lengths)
    source.add_argument("--questions", type=Path, help="CSV or JSON of document, question, answer")
    parser.add_argument("--turns", type=count, default=3, help="in a conversation (default: 3)")
    longest = "of a reply, with its thinking (default: 4096, or an eighth of the context)"
    parser.add_argument("--max-tokens", type=count, help=longest)
    parser.add_argument("--min-recall", type=amount, default=0.9, help="0 to 1 (default: 0.9)")
    parser.add_argument("--output", type=output_file, help="write the heat maps to this HTML file")


def run(args: argparse.Namespace) -> int:
    from k3_plugin.cli.eval_recall.asking import Asker
    from k3_plugin.cli.eval_recall.question_file import read_questions
    from k3_plugin.cli.eval_recall.results import as_page, as_text, recall
    from k3_plugin.cli.probing.server import Server

    if args.min_recall > 1:
        raise K3Error(f"--min-recall is a share from 0 to 1, not {args.min_recall:g}.")
    if args.turns > len(DEPTHS) and not args.questions:
        raise K3Error(f"A built-in document has {len(DEPTHS)} facts, so --turns cannot be more.")
    own = args.questions and read_questions(args.questions, args.turns)
    with closing(Server(args.url, args.served_model_name)) as server:
        asker = Asker(server, args.max_tokens)
        conversations = own or asker.built_in(args.lengths, args.turns)
        asked = (trial for conversation in conversations for trial in asker.converse(conversation))
        trials = list(progress(asked, "requests", sum(2 * len(c.questions) for c in conversations)))

    shares = recall(trials)
    passed = min(shares.values()) >= args.min_recall
    report = {"passed": passed, "recall": shares, "trials": list(map(asdict, trials))}
    print(json.dumps(report) if args.json else "\n".join(as_text(trials)))
    if args.output:
        args.output.write_bytes(as_page(server.model, trials))
    return 0 if passed else 1
