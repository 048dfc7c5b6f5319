"""Say how much of a prompt would be restored, and why no more. Exits with 1 for a miss.

k3 cache explain /models/Kimi-K3 prompt.json --dir /var/cache/k3 --salt tenant-7
"""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path

from k3_plugin.cache.metrics import Metrics
from k3_plugin.cli.cache import add_folder_argument, existing_cache, logger, show
from k3_plugin.errors import K3Error


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the checkpoint's folder or hub name")
    parser.add_argument(
        "tokens", help="a JSON list of token ids, or a /tokenize reply: a file, or - for stdin"
    )
    add_folder_argument(parser)
    parser.add_argument("--salt", help="the request's cache_salt")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])


def run(args: argparse.Namespace) -> int:
    tokens = read_tokens(args.tokens)

    from k3_plugin.cache.admin.explain import explain
    from k3_plugin.cache.transfer.store import Store
    from k3_plugin.checkpoint.folder import locate
    from k3_plugin.serving.cache_identity import describe_checkpoint
    from k3_plugin.serving.choices import choose

    with existing_cache(args) as (settings, _):
        numerics = choose("cpu").numerics.key_facts()
        model = describe_checkpoint(locate(args.model), settings.folder, args.dtype, numerics)
        with closing(Store(settings, *model, Metrics(logger))) as store:
            explanation = explain(store, tokens, args.salt)
    show(args, {"prompt_tokens": len(tokens), **explanation._asdict()})
    return 0 if explanation.restored_tokens else 1


def read_tokens(source: str) -> list[int]:
    try:
        data = sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes()
        content = json.loads(data)
    except (OSError, ValueError) as error:
        raise K3Error(f"{source} cannot be read as JSON: {error}") from None
    tokens = content.get("tokens") if isinstance(content, dict) else content
    if not isinstance(tokens, list) or not all(type(n) is int and 0 <= n < 2**32 for n in tokens):
        raise K3Error(f'{source} must hold token ids, as [1, 2, 3] or {{"tokens": [1, 2, 3]}}.')
    return tokens
