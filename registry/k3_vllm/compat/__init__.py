"""Patches vLLM's internals, each with its reason. `cpu.py` has those that only a CPU needs.

vLLM is imported inside each function, as one of them runs before vLLM knows its platform.
"""

from collections.abc import Callable
from copy import copy
from functools import cache, partial
from typing import Any

import msgspec

from k3_plugin.hosts.reach import patches, uses
from k3_plugin.hosts.versions import finds_platform


@uses("vllm.platforms:builtin_platform_plugins", "vllm.plugins:load_plugins_by_group")
def another_platform_works(ours: Callable[[], str | None]) -> bool:
    """Runs vLLM's detectors again, as it does not tell a platform plugin what else it found."""
    from vllm.platforms import builtin_platform_plugins
    from vllm.plugins import PLATFORM_PLUGINS_GROUP, load_plugins_by_group

    plugins = load_plugins_by_group(PLATFORM_PLUGINS_GROUP)
    detectors = [*builtin_platform_plugins.values(), *plugins.values()]
    return any(finds_platform(detect) for detect in detectors if detect is not ours)


@uses(
    "vllm.model_executor.models.config:MODELS_CONFIG_MAP",
    "vllm.model_executor.models.config:VerifyAndUpdateConfig.verify_and_update_config",
    "vllm.model_executor.models.config:VerifyAndUpdateConfig.verify_and_update_model_config",
)
def hook_config(
    architecture: str,
    after_engine_hook: Callable[[Any], None],
    replace_model_hook: Callable[[Any], None] | None = None,
) -> None:
    """Hooks one architecture's configuration. No other hook runs on every platform."""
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


@patches("vllm.engine.arg_utils:EngineArgs.from_cli_args")
def before_engine_args(build: Any, adjust: Callable[[Any], None]) -> Any:
    """Shows `adjust` the server's flags, such as the tool parser, which no config hook sees."""

    def adjust_and_build(cls: type, args: Any) -> Any:
        adjust(args)
        return build.__func__(cls, args)

    return classmethod(adjust_and_build)


@cache
@patches("vllm.engine.arg_utils:EngineArgs.create_engine_config")
def before_engine_config(create: Any, check: Callable[[str], None]) -> Any:
    """Shows `check` the model's name. No config hook runs for a model that has no config.json."""

    def check_and_create(args: Any, *more: Any, **options: Any) -> Any:
        check(args.model)
        return create(args, *more, **options)

    return check_and_create


@cache
@patches("vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args")
def raise_default_chunk(set_defaults: Any, chunk: Callable[[Any, Any], int]) -> Any:
    """Lets `chunk` raise --max-num-batched-tokens. No hook can tell if the user gave that."""

    def set_and_raise(args: Any, usage: Any, model_config: Any, parallel_config: Any) -> None:
        given = args.max_num_batched_tokens
        set_defaults(args, usage, model_config, parallel_config)
        if given is None:
            usable = args.max_num_seqs * model_config.max_model_len
            ours = min(chunk(model_config, parallel_config), usable)
            args.max_num_batched_tokens = max(args.max_num_batched_tokens, ours)

    return set_and_raise


@cache
@patches("vllm.v1.engine.async_llm:AsyncLLM._add_request")
def refuse_unsendable_requests(add: Any) -> Any:
    """Answers 400, not 500, to what msgpack cannot carry, such as half of a surrogate pair."""
    from vllm.exceptions import VLLMValidationError

    async def check_and_add(engine: Any, request: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            msgspec.msgpack.encode(request, enc_hook=lambda _: None)
        except (UnicodeEncodeError, OverflowError) as error:
            raise VLLMValidationError(f"A field of the request is malformed: {error}") from None
        return await add(engine, request, *args, **kwargs)

    return check_and_add


@cache
@patches("vllm.sampling_params:SamplingParams.update_from_generation_config")
def stop_at(update: Any, ids: frozenset[int]) -> Any:
    """Ends a reply at these tokens too. vLLM reads its list only from the checkpoint's files."""
    from vllm import envs
    from vllm.exceptions import VLLMValidationError

    def update_with_ids(params: Any, config: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        stored = config.get("eos_token_id") or ()
        every = [*ids, *([stored] if isinstance(stored, int) else stored)]
        update(params, config | {"eos_token_id": every}, *args, **kwargs)
        # The engine counts them again, and an error there ends the thread that reads requests.
        if len(params.stop_token_ids) > (most := envs.VLLM_MAX_STOP_TOKEN_IDS):
            problem = f"stop_token_ids may hold at most {most} ids, with the model's end tokens."
            raise VLLMValidationError(problem, parameter="stop_token_ids")

    return update_with_ids


@patches("vllm.v1.worker.gpu_worker:Worker.reload_weights")
def before_weight_reload(reload: Any, notify: Callable[[], None]) -> Any:
    """Calls `notify` before the weights are replaced. vLLM does not tell a connector of that."""

    def notify_and_reload(*args: Any, **kwargs: Any) -> Any:
        notify()
        return reload(*args, **kwargs)

    return notify_and_reload


@patches("vllm.config.vllm:VllmConfig._verify_kv_transfer_compat")
def allow_expandable_segments(verify: Any, connector: str) -> Any:
    """Lets our connector run under `expandable_segments`, which breaks only those that use RDMA."""

    def verify_others(vllm_config: Any) -> None:
        if getattr(vllm_config.kv_transfer_config, "kv_connector", None) != connector:
            verify(vllm_config)

    return verify_others


@cache
@uses(
    "vllm.v1.core.sched.scheduler:Scheduler.schedule",
    "vllm.v1.core.sched.scheduler:Scheduler.update_from_output",
    "vllm.v1.core.sched.scheduler:Scheduler._free_request_blocks",
)
def watch_scheduler(watcher_for: Callable[[Any], Any]) -> None:
    """Shows a watcher each step and each request that leaves, whichever scheduler class runs."""
    from vllm.v1.core.sched.scheduler import Scheduler

    schedule, update = Scheduler.schedule, Scheduler.update_from_output
    free = Scheduler._free_request_blocks

    def watcher(scheduler: Any) -> Any:
        if "k3_watcher" not in vars(scheduler):
            scheduler.k3_watcher = watcher_for(scheduler)
        return scheduler.k3_watcher

    def watched_schedule(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        step = partial(schedule, scheduler, *args, **kwargs)
        return watching.schedule(step) if (watching := watcher(scheduler)) else step()

    def watched_update(scheduler: Any, step: Any, output: Any) -> Any:
        if watching := watcher(scheduler):
            watching.step_has_run(step)
        return update(scheduler, step, output)

    def watched_free(scheduler: Any, request: Any) -> None:
        if watching := watcher(scheduler):
            watching.request_leaves(request)
        free(scheduler, request)

    Scheduler.schedule, Scheduler.update_from_output = watched_schedule, watched_update
    Scheduler._free_request_blocks = watched_free


@cache
@patches("vllm.v1.core.sched.scheduler:Scheduler._mamba_block_aligned_split")
def split_prefills_by_state_blocks(split: Any) -> Any:
    """vLLM cuts a prefill by the shortest block. If that is a draft's, snapshots are missed."""

    def split_by_longest_block(scheduler: Any, *args: Any, **kwargs: Any) -> Any:
        if scheduler.cache_config.block_size != scheduler.block_size:
            scheduler.cache_config = copy(scheduler.cache_config)  # a worker may share it
            scheduler.cache_config.block_size = scheduler.block_size
        return split(scheduler, *args, **kwargs)

    return split_by_longest_block


@cache
@patches("vllm.v1.worker.gpu.model_runner:GPUModelRunner.sample")
def accept_drafts_up_to(sample: Any, interval: int) -> Any:
    """Rejects the drafts past each multiple of `interval`. A shorter draft would lose the graph."""

    def sample_and_cut(runner: Any, hidden_states: Any, batch: Any, *args: Any) -> Any:
        output, sampled, rejected = sample(runner, hidden_states, batch, *args)
        if batch.num_draft_tokens:
            start = runner.req_states.num_computed_tokens.gpu[batch.idx_mapping]
            excess = (start % interval + sampled - interval).clamp_(min=0)
            sampled -= excess
            rejected += excess
        return output, sampled, rejected

    return sample_and_cut


@cache
@patches("vllm.v1.worker.mamba_utils:MambaSpecDecodeGPUContext.run_fused_postprocess_align")
def settle_states_at(settle: Any, interval: int) -> Any:
    """Moves an accepted state out of its draft's slot at each multiple of `interval`.

    vLLM does so for a request that is at the end of a block, so it is told that these are.
    """

    def settle_more(
        context: Any, count: int, accepted: Any, columns: Any, at: Any, rows: Any
    ) -> None:
        block_end = at + -at % context.block_size
        settle(context, count, accepted, columns, block_end.where(at % interval == 0, at), rows)

    return settle_more


@uses("vllm.ray.ray_env:DEFAULT_ENV_VAR_PREFIXES")
def send_variables_to_ray(prefix: str) -> None:
    """Has vLLM copy our variables to Ray's workers, which do not inherit the environment."""
    from vllm.ray.ray_env import DEFAULT_ENV_VAR_PREFIXES

    DEFAULT_ENV_VAR_PREFIXES.add(prefix)


@uses("vllm.config.model_arch:ModelArchitectureConfig.quantization_config")
def hide_quantization(model_config: Any) -> None:
    """Stops vLLM from looking for its own kernels for packed weights, which a device may lack."""
    model_config.quantization = None
    model_config.model_arch_config.quantization_config = None


@uses("vllm.transformers_utils.repo_utils:get_hf_file_to_dict")
def stored_config(model_config: Any) -> dict[str, Any]:
    """Reads config.json as stored, before vLLM's config classes have dropped or filled fields."""
    from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

    name = model_config.hf_config_path or model_config.model
    return get_hf_file_to_dict("config.json", name, model_config.revision) or {}


@uses("vllm.config.model_arch:ModelArchitectureConfig.head_size")
def set_row_width(model_config: Any, width: int) -> None:
    """Sets the width that vLLM sizes a block from. It does not ask the layers' own specs."""
    model_config.model_arch_config.head_size = width


@cache
@patches("vllm.v1.worker.gpu.model_runner:GPUModelRunner.gather_batch_req_state")
def mark_padded_prompts(gather: Any) -> Any:
    """Marks a one-token prompt that vLLM padded with drafts. Else they would stay in its state."""

    def gather_and_mark(*args: Any, **kwargs: Any) -> Any:
        state, uniform_count = gather(*args, **kwargs)
        if state and state.has_prefill and state.num_draft_tokens_np is not None:
            state.prefill_runs_as_decode_np[state.num_draft_tokens_np > 0] = True
        return state, uniform_count

    return gather_and_mark
