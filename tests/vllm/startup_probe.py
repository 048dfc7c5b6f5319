"""Run in vLLM's environment by the start-up tests. Each mode prints one line of JSON."""

import json
import os
import sys


def registrations():
    from transformers import PreTrainedConfig
    from vllm import ModelRegistry
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP
    from vllm.platforms import current_platform
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    return {
        "platform": type(current_platform).__name__,
        "models": {name: model.module_name for name, model in ModelRegistry.models.items()},
        "hooks": {name: hook.__module__ for name, hook in MODELS_CONFIG_MAP.items()},
        "config_reader": PreTrainedConfig._dict_from_json_file.__module__,
    }


def moved_import():
    import vllm.model_executor.models.config
    import vllm.tokenizers

    del vllm.tokenizers.TokenizerRegistry
    return registrations()


def refusals(cases):
    from vllm import LLM
    from vllm.engine import arg_utils

    arg_utils.get_model_path = lambda name, _: name  # as online, a hub name stays as it is
    messages = {}
    for name, arguments in json.loads(cases).items():
        try:
            LLM(**arguments)
            messages[name] = "started"
        except Exception as error:
            messages[name] = f"{type(error).__name__}: {error}"
    return messages


def configurations(recipes):
    from unittest.mock import patch

    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser, found = AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()), {}
    for name, (flags, env) in json.loads(recipes).items():
        try:
            with patch.dict(os.environ, env):
                arguments = AsyncEngineArgs.from_cli_args(parser.parse_args(flags.split()))
                found[name] = _cache_facts(arguments.create_engine_config())
        except Exception as error:
            found[name] = f"{type(error).__name__}: {error}"
    return found


def chunks(cases):
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    configs = (
        EngineArgs(**case).create_engine_config(UsageContext.OPENAI_API_SERVER)
        for case in json.loads(cases)
    )
    return [config.scheduler_config.max_num_batched_tokens for config in configs]


def sockets(folder, cases):
    """Each case's layout, and the threads and CPUs of its last rank."""
    from vllm import EngineArgs

    from k3_vllm.cpu.sockets import bind_worker
    from tests.hosts.two_sockets import in_each_case

    def settle(**arguments):
        parallel = EngineArgs(**arguments).create_engine_config().parallel_config
        threads = bind_worker(parallel, parallel.world_size - 1, parallel.world_size)
        return parallel.tensor_parallel_size, parallel.enable_expert_parallel, threads

    return in_each_case(folder, cases, settle)


def _cache_facts(config):
    from vllm.ray.ray_env import get_env_vars_to_copy

    transfer, names = config.kv_transfer_config, ("kv_connector", "kv_role")
    return {
        "connectors": [
            [*map(entry.get, names), entry.get("kv_connector_extra_config", {})]
            for entry in transfer.get_from_extra_config("connectors", [vars(transfer)])
        ],
        "engine_id": transfer.engine_id,
        "role": transfer.kv_role,
        "hit_unit": config.cache_config.prefix_match_unit,
        "hybrid": not config.scheduler_config.disable_hybrid_kv_cache_manager,
        "sent_to_ray": [name for name in get_env_vars_to_copy() if name.startswith("K3_CACHE")],
    }


if __name__ == "__main__":
    print("RESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
