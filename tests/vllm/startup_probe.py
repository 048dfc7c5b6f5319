"""Run in vLLM's environment by the start-up tests. Each mode prints one line of JSON."""

import json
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
    import vllm.tool_parsers

    del vllm.tool_parsers.ToolParserManager
    return registrations()


def refusals(cases):
    from vllm import LLM

    messages = {}
    for name, arguments in json.loads(cases).items():
        try:
            LLM(**arguments)
            messages[name] = "started"
        except Exception as error:
            messages[name] = f"{type(error).__name__}: {error}"
    return messages


if __name__ == "__main__":
    print("RESULT", json.dumps(globals()[sys.argv[1]](*sys.argv[2:])))
