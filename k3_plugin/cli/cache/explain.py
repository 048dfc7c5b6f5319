"""Say how much of a prompt would be restored, and why no more. Exits with 1 for a miss.

k3 cache explain /models/Kimi-K3 request.json --dir /var/cache/k3
"""

import argparse
import json
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

from k3_plugin.cache.metrics import Metrics
from k3_plugin.cli.cache import add_folder_argument, existing_cache, logger, show
from k3_plugin.errors import K3Error, RequestError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="the checkpoint's folder or hub name")
    parser.add_argument(
        "tokens",
        metavar="request",
        help="JSON in a file, or - for stdin: a request to a chat or completions route, "
        "a list of token ids, or a /tokenize reply",
    )
    add_folder_argument(parser)
    parser.add_argument("--salt", help="the cache_salt (default: the request's)")
    parser.add_argument("--dtype", default="bfloat16", choices=["bfloat16", "float16", "float32"])
    parser.add_argument(
        "--as-served",
        action="store_true",
        help="take the dtypes and the draft from the last server to start with these weights",
    )


def run(args: argparse.Namespace) -> int:
    request = _read_json(args.tokens)

    from k3_plugin.cache.admin.explain import as_last_served, explain
    from k3_plugin.cache.transfer.store import Store
    from k3_plugin.checkpoint.folder import locate
    from k3_plugin.serving.cache_identity import describe_checkpoint
    from k3_plugin.serving.choices import choose

    with existing_cache(args) as (settings, folder):
        tokens, salt = _prompt(request, model := locate(args.model), args.tokens)
        numerics = choose("cpu").numerics.key_facts()
        identity, layout = describe_checkpoint(model, settings.folder, args.dtype, numerics)
        served = as_last_served(folder, identity.weights, layout) if args.as_served else None
        with closing(Store(settings, identity, layout, Metrics(logger))) as store:
            if served:
                store.identity, store.layout = served
            explanation = explain(store, tokens, salt if args.salt is None else args.salt)
    show(args, {"prompt_tokens": len(tokens), **explanation._asdict()})
    return 0 if explanation.restored_tokens else 1


def _read_json(source: str) -> Any:
    try:
        return json.loads(sys.stdin.buffer.read() if source == "-" else Path(source).read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise K3Error(f"{source} cannot be read as JSON: {error}") from None


def _prompt(request: Any, model: Path, source: str) -> tuple[list[int], str | None]:
    """Return the token ids that a server would make of a request, and the request's salt."""
    from k3_plugin.chat.apis import prompt_ids
    from k3_plugin.chat.vocabulary import Vocabulary

    fields = request if isinstance(request, dict) else {"tokens": request}
    if not isinstance(salt := fields.get("cache_salt"), str | None):
        raise K3Error(f"{source}: cache_salt must be a string.")
    if fields.get("previous_response_id"):
        raise K3Error(f"{source}: only its server knows the turns before previous_response_id.")
    if "messages" in fields or "input" in fields:
        try:
            return prompt_ids(fields, model), salt
        except RequestError as error:
            raise K3Error(f"{source}: {error}") from None
    if isinstance(text := fields.get("prompt"), str):
        return Vocabulary.load(model).encode(text), salt
    tokens = fields.get("tokens", fields.get("prompt"))
    if not isinstance(tokens, list) or not all(type(n) is int and 0 <= n < 2**32 for n in tokens):
        raise K3Error(
            f'{source} must hold a request with "messages", "input" or one "prompt", '
            'or token ids, as [1, 2, 3] or {"tokens": [1, 2, 3]}.'
        )
    return tokens, salt
