"""Run in SGLang's environment: takes commands through its configuration, as if on a GPU."""

import json
import logging
import os
import shlex
import sys
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest.mock import patch

GPUS = {
    "hopper": {"is_sm90": True, "is_hopper_with_cuda_12_3": True, "device_sm": 90},
    "blackwell": {"is_sm100": True, "is_blackwell": True, "device_sm": 100},
}


def resolve(gpu, command):
    """Returns the resolved arguments and the plugin's warnings, or the refusal."""
    from sglang.srt.arg_groups.arg_utils import record_fields
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import prepare_server_args

    from k3_sglang.model_config import stored_model

    words, capability = shlex.split(command), (GPUS[gpu]["device_sm"] // 10, 0)
    variables = {}
    while not words[0].startswith("--"):
        variables.update([words.pop(0).split("=", 1)])
    logger, warnings = logging.getLogger("sglang.k3_plugin"), BufferingHandler(100)
    with (
        patch.dict(os.environ, variables),
        patch.object(logger, "handlers", [warnings]),
        patch("torch.cuda.get_device_capability", return_value=capability),
        override_platform(is_cuda=True, device_capability=capability, **GPUS[gpu]),
    ):
        server_args = prepare_server_args([*words, "--device", "cuda", "--random-seed", "0"])
        try:
            server_args.resolve_once()
        except Exception as error:
            return {"refusal": f"{type(error).__name__}: {error}"}
        args = resolving_view(server_args)
        return {
            "args": {f.name: getattr(args, f.name) for f in record_fields(type(server_args))},
            "warnings": [record.getMessage() for record in warnings.buffer],
            "weights_url": stored_model(args).weights_url,
        }


def hosts_answer_to_dcp():
    """What a scheduler says of any plugin's storage backend under --dcp-size 8."""
    from sglang.srt.managers import cache_controller

    pool = SimpleNamespace(layout="page_first")
    controller = SimpleNamespace(
        enable_storage=False, storage_host_pool=pool, host_memory_mode="cache"
    )
    settings = SimpleNamespace(attn_dcp_size=8, hicache_storage_key_scheme=None)
    with patch.multiple(
        cache_controller, get_parallel=lambda: settings, get_memory=lambda: settings
    ):
        try:
            cache_controller.HiCacheController.attach_storage_backend(controller, "dynamic")
        except NotImplementedError as error:
            return str(error)


if __name__ == "__main__":
    from sglang.srt.plugins import load_plugins

    load_plugins()
    sys.path.insert(0, sys.argv[1])  # it holds stand-ins for the download clients
    found = {name: resolve(*case) for name, case in json.loads(sys.argv[2]).items()}
    print("RESULT", json.dumps(found | {"dcp": hosts_answer_to_dcp()}, default=repr))
