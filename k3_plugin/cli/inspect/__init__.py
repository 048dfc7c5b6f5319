"""Draw a prompt's AttnRes weights, KDA memory and expert load on one web page. Needs no GPU.

k3 inspect /models/Kimi-K3 --prompt "The key is under the mat." --output inside.html
"""

import argparse
import codecs
import json
from pathlib import Path

from k3_plugin.cli.arguments import add_deterministic_argument, output_file
from k3_plugin.errors import K3Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the checkpoint's folder or hub name")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="plain text, to which no chat format is added")
    prompt.add_argument("--tokens", nargs="+", type=int, metavar="ID", help="or else token ids")
    page = "the HTML file to write (default: inspect.html)"
    parser.add_argument("--output", type=output_file, default="inspect.html", help=page)
    add_deterministic_argument(parser)


def run(args: argparse.Namespace) -> int:
    from k3_plugin.checkpoint.folder import locate_readable
    from k3_plugin.cli.inspect.figures import draw
    from k3_plugin.cli.inspect.observe import observe
    from k3_plugin.cli.probing.layerwise import open_source
    from k3_plugin.serving.choices import choose

    folder, choices = locate_readable(args.model), choose("cpu", args.deterministic)
    source = open_source(folder, choices)
    if args.tokens:
        tokens, texts = args.tokens, [f"{token} " for token in args.tokens]
    else:
        tokens, texts = _tokenize(folder, args.prompt)
    seen = observe(source, tokens) | {"kernels": choices.describe_kernels()}
    args.output.write_bytes(draw(args.model, texts, seen, source.config.residual_block_size))
    print(json.dumps(seen) if args.json else f"Wrote {args.output}")
    return 0


def _tokenize(folder: Path, text: str) -> tuple[list[int], list[str]]:
    """Returns the ids of plain text, and each id's text. A chat marker's spelling stays text."""
    from k3_plugin.chat.vocabulary import RANKS_FILE, Vocabulary, holds_vocabulary

    if not holds_vocabulary(folder):
        raise K3Error(f"{folder} has no {RANKS_FILE}. Fetch it, or give the prompt as --tokens.")
    vocabulary = Vocabulary.load(folder, required=())
    tokens = vocabulary.encode(text)
    # A character may span several tokens, and is shown with the last of them.
    decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
    return tokens, list(map(decode, vocabulary.encoding.decode_tokens_bytes(tokens)))
