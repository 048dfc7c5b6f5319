"""Puts our model in place of SGLang's own, where the settings say so.

The launching process decides, and records its choice by naming our attention backend in the server
arguments. Every other process reads the choice from there.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from k3_plugin.checkpoint.foreign import refuse_kimi_gguf
from k3_plugin.errors import K3Error
from k3_plugin.hosts.configs import accept_byte_order_marks
from k3_plugin.serving.support import ARCHITECTURES, K3_ARCHITECTURES, gpu_needed
from k3_sglang import logger
from k3_sglang.compat import hooks
from k3_sglang.cpu import on_our_platform
from k3_sglang.cpu.sockets import default_to_nodes
from k3_sglang.model_config import fetch_config, is_url, names_a_model, stored_model
from k3_sglang.offload.config import enable_storage, report_storage_off, why_storage_is_off
from k3_sglang.plan import read_plan, storage_options
from k3_sglang.server_args import BACKEND, adapt_server_args
from k3_sglang.turn_ends import keep_turn_ends


def install_hooks() -> None:
    accept_byte_order_marks()
    hooks.after_publish(_prepare_process)
    choices.add_attention_backend_choices([BACKEND])
    choices.add_deterministic_attention_backend_choices([BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([BACKEND])
    # This is the first step, so SGLang has not yet read the model's config.
    register_resolution_hook("validate_removed_options")(_resolve)


def _resolve(server_args: Any, host_step: Callable[[Any], None]) -> None:
    host_step(server_args)
    args = resolving_view(server_args)
    fetch_config(server_args)
    architecture = stored_model(args).architecture
    may_be_ours = architecture in ARCHITECTURES or (not architecture and is_url(args.model_path))
    if storage_off := may_be_ours and why_storage_is_off(args):
        report_storage_off(args, storage_off)
    if architecture not in ARCHITECTURES:
        _check_other_model(args, architecture)
        return
    plan = read_plan(args)
    if plan.ours and plan.model.weights_url:
        raise K3Error(f"k3-plugin's model maps its weights from a folder. Copy {args.model_path}.")
    if plan.ours and on_our_platform():
        default_to_nodes(server_args, plan)
        plan = read_plan(args := resolving_view(server_args))
    plan.check(logger)
    if stores := plan.cache and not storage_off:
        enable_storage(server_args, plan)
    if plan.ours:
        adapt_server_args(server_args, plan)
    if plan.ours or stores:
        keep_turn_ends(server_args)


def _check_other_model(args: Any, architecture: str | None) -> None:
    if storage_options(args):
        raise K3Error(f"The k3 storage backend knows only {', '.join(ARCHITECTURES)}.")
    if args.attention_backend == BACKEND:
        raise K3Error(f"--attention-backend {BACKEND} is only for {', '.join(ARCHITECTURES)}.")
    if args.device is None and on_our_platform():
        refuse_kimi_gguf(args.model_path)
        if architecture:
            raise gpu_needed("SGLang", architecture)


def _prepare_process(server_args: Any, role: str) -> None:
    args = resolving_view(server_args)
    if role == "scheduler" and storage_options(args):
        from k3_sglang.offload.scheduler import prepare_for_storage

        prepare_for_storage(server_args)
    if role == "tokenizer" and storage_options(args):
        from k3_sglang.compat.stopping import stop_engines_gently

        stop_engines_gently()
    if args.attention_backend != BACKEND:
        if role == "tokenizer" and names_a_model(args):
            _account_for_host_model(server_args)
        return

    if stored_model(args).architecture in K3_ARCHITECTURES:
        from k3_sglang.inputs import prepare_inputs

        prepare_inputs(args, role)
    else:
        from k3_sglang.inputs import prepare_kimi_linear_inputs

        prepare_kimi_linear_inputs(args)
    if role == "tokenizer":
        from k3_sglang.requests import guard_requests

        guard_requests()
    if role in ("tokenizer", "scheduler"):
        hooks.register_models("k3_sglang.models")
    if role == "scheduler":
        from k3_sglang.scheduler import prepare_scheduler

        prepare_scheduler(server_args)


def _account_for_host_model(server_args: Any) -> None:
    """Logs that SGLang's own K3 serves, or refuses if ours should have."""
    if model_config_of(server_args).hf_config.architectures[0] not in ARCHITECTURES:
        return
    plan = read_plan(args := resolving_view(server_args))
    if plan.ours:
        raise K3Error(
            f"k3-plugin should serve {plan.model.name}, but did not see it in time. Give a folder "
            "or a Hugging Face name, and call sglang.srt.plugins.load_plugins() before "
            "launch_server(). K3_PLUGIN=off selects SGLang's own model."
        )
    plan.announce(logger)
    if not (storage_options(args) or why_storage_is_off(args)):
        report_storage_off(args, "Call sglang.srt.plugins.load_plugins() before launch_server().")
