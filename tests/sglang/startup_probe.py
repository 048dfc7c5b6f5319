"""Run in SGLang's environment by the start-up tests. Each mode prints one line of JSON."""

import json
import os
import sys
from unittest.mock import patch


def offer_accelerator():
    """The entry point of another plugin."""
    return "tests.sglang.platforms.AcceleratorPlatform"


def registrations():
    from sglang.srt.arg_groups import choices, resolution_hooks
    from sglang.srt.platforms import current_platform
    from sglang.srt.plugins import HookRegistry, load_plugins

    load_plugins()
    return {
        "platform": type(current_platform).__name__,
        "hooks": [*HookRegistry._hooks, *resolution_hooks._HOOKS],
        "backends": choices.ATTENTION_BACKEND_CHOICES,
    }


def refusals(cases):
    """Names in capitals are environment variables."""
    from sglang import Engine

    messages = {}
    for name, case in json.loads(cases).items():
        variables = {key: case.pop(key) for key in list(case) if key.isupper()}
        with patch.dict(os.environ, variables):
            messages[name] = _outcome(Engine, **case)
    return messages


def choices(cases):
    """What the launching process settles for each case, just before it would start others."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs
    from sglang.srt.utils import configure_logger

    load_plugins()
    from sglang.srt.runtime_context import publish

    found = []
    for case in json.loads(cases):
        with patch.dict(os.environ, K3_PLUGIN=case.pop("K3_PLUGIN")):
            server_args = ServerArgs(log_level="error", **case)
            configure_logger(server_args)
            server_args.resolve_once()
            publish(server_args, role="tokenizer")
        args = resolving_view(server_args)
        graphs = args.cuda_graph_config
        found.append(
            {
                "backend": args.attention_backend,
                "page_size": args.page_size,
                "sleeps": args.sleep_on_idle,
                "prefill_graphs": graphs.prefill.backend,
                "overrides": json.loads(args.json_model_override_args),
            }
        )
    return found


def chunks(cases):
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    load_plugins()
    found = []
    for case in json.loads(cases):
        (server_args := ServerArgs(**case)).resolve_once()
        args = resolving_view(server_args)
        found.append([args.chunked_prefill_size, args.max_prefill_tokens])
    return found


def sockets(folder, cases):
    """Each case's layout, and the threads and CPUs of its last rank."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.plugins import load_plugins
    from sglang.srt.runtime_context import SpawnRanks, publish, reset_context
    from sglang.srt.server_args import ServerArgs

    from k3_sglang.cpu.sockets import bind_scheduler
    from tests.hosts.two_sockets import in_each_case

    def settle(**arguments):
        reset_context()
        (server_args := ServerArgs(**arguments)).resolve_once()
        args = resolving_view(server_args)
        world = args.tp_size * args.pp_size
        last = SpawnRanks(world_rank=world - 1, dp_rank=args.dp_size - 1, gpu_id=0)
        publish(server_args, role="probe", ranks=last)
        return args.tp_size, args.ep_size > 1, bind_scheduler(args, world * args.dp_size)

    load_plugins()
    return in_each_case(folder, cases, settle)


def last_page_hashes():
    from k3_sglang.compat.page_hashes import page_hashes

    tokens, images = [*range(5), *[2**61 + 1] * 4, *range(5)], ((5, b"a" * 32), (11, b"b" * 32))
    chains = [page_hashes(tokens, images, None, 4), page_hashes(tokens, (), b"p" * 32, 4)]
    return [list(chain)[-1] for chain in chains]


def loaded_late(model):
    """As `launch_server` does when it is called from Python."""
    from sglang.srt import runtime_context
    from sglang.srt.plugins import load_plugins
    from sglang.srt.server_args import ServerArgs

    server_args = ServerArgs(model_path=model)
    server_args.resolve_once()
    load_plugins()
    return _outcome(runtime_context.publish, server_args, role="tokenizer")


def renamed_internal():
    from sglang.srt import runtime_context

    import k3_sglang

    del runtime_context.publish
    found = registrations()
    with patch.dict(os.environ, K3_PLUGIN="on"):
        return found | {"forced": _outcome(k3_sglang.register)}


def _outcome(function, *args, **kwargs):
    try:
        function(*args, **kwargs)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {error}"
    return "started"


if __name__ == "__main__":
    print("RESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
