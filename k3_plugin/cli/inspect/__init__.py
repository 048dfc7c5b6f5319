"""Draw a prompt's AttnRes weights, KDA memory and expert load on one web page. Needs no GPU.

k3 inspect /models/Kimi-K3 --prompt "The key is under the mat." --output inside.html
"""

import argparse
import json

from k3_plugin.cli.arguments import output_file
from k3_plugin.cli.reporting.files import write_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the checkpoint's folder or hub name")
    prompt = parser.add_mutually_exclusive_group(required=True)
    prompt.add_argument("--prompt", help="plain text, to which no chat format is added")
    prompt.add_argument("--tokens", nargs="+", type=int, metavar="ID", help="or else token ids")
    parser.add_argument(
        "--output", type=output_file, default="inspect.html", help="(default: inspect.html)"
    )


def run(args: argparse.Namespace) -> int:
    import torch

    from k3_plugin.checkpoint.folder import locate
    from k3_plugin.cli.inspect.figures import draw
    from k3_plugin.cli.inspect.observe import observe
    from k3_plugin.cli.inspect.prompt import tokenize
    from k3_plugin.cli.probing.device import configured_kernels
    from k3_plugin.cli.probing.layerwise import Weights

    folder = locate(args.model)
    weights = Weights.open(folder)
    if args.tokens:
        tokens, pieces = args.tokens, [f"{token} " for token in args.tokens]
    else:
        tokens, pieces = tokenize(folder, args.prompt)
    seen = observe(weights, tokens, configured_kernels(torch.device("cpu")))
    write_output(args.output, draw(args.model, pieces, seen, weights.config.residual_block_size))
    print(json.dumps(seen) if args.json else f"Wrote {args.output}")
    return 0
