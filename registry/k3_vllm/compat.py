"""Every patch of vLLM's internals, with its reason. tests/vllm runs each against the real host.

vLLM is imported inside each function, as one of them runs before vLLM knows its platform.
"""

from collections.abc import Callable, Mapping
from typing import Any


def another_platform_works(ours: Callable[[], str | None]) -> bool:
    """vLLM does not tell a platform plugin what else it found, so run its detectors again."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    def works(detect: Callable[[], str | None]) -> bool:
        try:
            return detect() is not None
        except Exception:  # vLLM also takes a failed detector to mean "not here"
            return False

    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    detectors = [*builtin_platform_plugins.values(), *plugins.values()]
    return any(works(detect) for detect in detectors if detect is not ours)


def hook_config(
    architecture: str,
    after_engine_hook: Callable[[Any], None],
    replace_model_hook: Callable[[Any], None] | None = None,
) -> None:
    """This is the only hook that runs on every platform, and for one architecture alone."""
    from vllm.model_executor.models.config import MODELS_CONFIG_MAP, VerifyAndUpdateConfig

    host = MODELS_CONFIG_MAP.get(architecture, VerifyAndUpdateConfig)

    class Hooks(VerifyAndUpdateConfig):
        verify_and_update_model_config = staticmethod(
            replace_model_hook or host.verify_and_update_model_config
        )

        @staticmethod
        def verify_and_update_config(vllm_config: Any) -> None:
            # For K3.1 it would choose a cache that only its own kernels read.
            if replace_model_hook is None:
                host.verify_and_update_config(vllm_config)
            after_engine_hook(vllm_config)

    MODELS_CONFIG_MAP[architecture] = Hooks


def before_engine_args(adjust: Callable[[Any], None]) -> None:
    """The tool parser is a flag of the server, which no config hook is shown."""
    from vllm.engine.arg_utils import EngineArgs

    build = EngineArgs.from_cli_args.__func__

    def adjust_and_build(cls: type, args: Any) -> Any:
        adjust(args)
        return build(cls, args)

    EngineArgs.from_cli_args = classmethod(adjust_and_build)


def before_weight_reload(notify: Callable[[], None]) -> None:
    """A connector is not told that the weights behind its keys are being replaced."""
    from vllm.v1.worker.gpu_worker import Worker

    reload = Worker.reload_weights

    def notify_and_reload(*args: Any, **kwargs: Any) -> Any:
        notify()
        return reload(*args, **kwargs)

    Worker.reload_weights = notify_and_reload


def hide_quantization(model_config: Any) -> None:
    """vLLM would look for MXFP4 kernels of its own, and refuse a device that has none."""
    model_config.quantization = None
    model_config.model_arch_config.quantization_config = None


def stored_config(model_config: Any) -> dict[str, Any]:
    """config.json as it is stored, before vLLM's config classes have dropped or filled fields."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    name = model_config.hf_config_path or model_config.model
    return get_hf_file_to_dict("config.json", name, model_config.revision) or {}


def set_row_width(model_config: Any, width: int) -> None:
    """vLLM sizes a block from this, and not from the layers' own specs."""
    model_config.model_arch_config.head_size = width


def fit_context_to_memory(model_config: Any) -> None:
    """Acts as `--max-model-len auto` where none was given: a million tokens need 27 GiB."""
    if model_config.original_max_model_len is None:
        model_config.original_max_model_len = -1


def supply_runner_ops(ops: Mapping[str, Callable[..., Any]]) -> None:
    """The official wheel has no CPU build of `vllm._C`, which its CPU worker and runner call."""
    import torch

    for name, op in ops.items():
        if not hasattr(torch.ops._C, name):
            setattr(torch.ops._C, name, op)


def sample_without_triton() -> None:
    """With `CUDA_VISIBLE_DEVICES=""` vLLM expects a GPU to appear, and top-k calls Triton."""
    from vllm.v1.sample.ops import topk_topp_sampler

    topk_topp_sampler.HAS_TRITON = False


def keep_torch_ops() -> None:
    """`VLLM_BATCH_INVARIANT` would put Triton kernels in the place of torch's softmax and mean."""
    from vllm.model_executor.determinism import batch_invariant

    batch_invariant.init_batch_invariance = lambda: None


def keep_threads() -> None:
    """vLLM drops to one thread after loading, which suits only a process that drives a GPU."""
    from vllm.v1.worker import gpu_worker

    gpu_worker.set_torch_threads_for_runtime = lambda: None


def commit_memory_on_use(model_runner: Any) -> None:
    """vLLM writes zeros over its cache and its token table, which is 1 GiB at K3's context."""
    from vllm.v1.worker import utils

    from k3_plugin.system.memory import untouched_zeros

    utils._allocate_kv_cache_buffer = lambda size, device=None: untouched_zeros(size)
    table = model_runner.req_states.all_token_ids
    model_runner.req_states.all_token_ids = (
        untouched_zeros(table.nbytes).view(table.dtype).view(table.shape)
    )
