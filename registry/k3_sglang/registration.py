"""Puts our model in place of SGLang's own, where the settings say so.

The launching process decides, and records its choice by naming our attention backend in the server
arguments. Every other process reads the choice from there.
"""

from collections.abc import Callable
from typing import Any

from sglang.srt.arg_groups import choices
from sglang.srt.arg_groups.model_override_base import model_config_of, resolving_view
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from k3_plugin.errors import K3Error
from k3_plugin.hosts.byte_order_mark import tolerate_in_configs
from k3_plugin.serving.selection import ARCHITECTURES, K3_ARCHITECTURES, choose_model
from k3_plugin.serving.settings import Settings
from k3_sglang import logger
from k3_sglang.compat import hooks
from k3_sglang.model_config import peek_architecture
from k3_sglang.offload.config import enable_storage, our_options
from k3_sglang.server_args import BACKEND, adapt_server_args, names_a_model


def install_hooks() -> None:
    choices.add_attention_backend_choices([BACKEND])
    choices.add_deterministic_attention_backend_choices([BACKEND])
    choices.add_radix_supported_deterministic_attention_backend_choices([BACKEND])
    # This is the first step, so SGLang has not yet read the model's config.
    register_resolution_hook("validate_removed_options")(_resolve)
    hooks.after_publish(_prepare_process)


def _resolve(server_args: Any, host_step: Callable[[Any], None]) -> None:
    host_step(server_args)
    enable_storage(server_args)
    adapt_server_args(server_args, Settings.from_environment())


def _prepare_process(server_args: Any, role: str) -> None:
    if role == "scheduler" and our_options(resolving_view(server_args)):
        from k3_sglang.offload.scheduler import prepare_for_storage

        prepare_for_storage(server_args)
    if resolving_view(server_args).attention_backend != BACKEND:
        if role == "tokenizer" and names_a_model(server_args):
            _account_for_host_model(server_args)
        return

    tolerate_in_configs()
    if peek_architecture(args := resolving_view(server_args)) in K3_ARCHITECTURES:
        from k3_sglang.inputs import prepare_inputs

        prepare_inputs(args, role)
    if role in ("tokenizer", "scheduler"):
        hooks.register_models("k3_sglang.models")
    if role == "scheduler":
        from k3_sglang.scheduler import prepare_scheduler

        prepare_scheduler(server_args)


def _account_for_host_model(server_args: Any) -> None:
    """SGLang's own K3 serves only by choice, and never unannounced."""
    args = resolving_view(server_args)
    architecture = model_config_of(server_args).hf_config.architectures[0]
    if architecture not in ARCHITECTURES:
        return
    choice = choose_model(Settings.from_environment().plugin, args.device)
    if choice.ours:
        raise K3Error(
            f"k3-plugin should serve {args.model_path}, but did not see it in time. Give a folder "
            "or a Hugging Face name, and call sglang.srt.plugins.load_plugins() before "
            "launch_server(). K3_PLUGIN=off selects SGLang's own model."
        )
    logger.info("%s: SGLang's own model and kernels serve: %s", architecture, choice.reason)
