"""Turns on K3's parsers in `vllm serve`, where the user named none."""

from argparse import Namespace

from k3_plugin.checkpoint.folder import lacks_tokenizer
from k3_plugin.hosts.configs import peek_config
from k3_plugin.serving.support import K3_ARCHITECTURES

PARSER = "kimi_k3"


def default_to_parsers(args: Namespace) -> None:
    if not hasattr(args, "tool_call_parser") or args.skip_tokenizer_init:
        return
    architectures = peek_config(args.model, args.revision).get("architectures") or ()
    is_k3 = any(name in K3_ARCHITECTURES for name in architectures)
    if not is_k3 or lacks_tokenizer(args.tokenizer or args.model):
        return
    structured = args.structured_outputs_config
    args.reasoning_parser = args.reasoning_parser or structured.reasoning_parser or PARSER
    if args.tool_call_parser is None:
        args.tool_call_parser, args.enable_auto_tool_choice = PARSER, True
