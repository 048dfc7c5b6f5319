"""Checks and completes vLLM's configuration for speculative decoding with our model."""

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

from k3_plugin.serving.draft import check_draft
from k3_plugin.serving.plan import Plan
from k3_vllm.plan import FP8_NAMES

# Those whose drafter runs on a CPU. vLLM's own need Triton.
CPU_METHODS = ("ngram", "ngram_gpu", "dspark")
_GPU_ONLY = ("attention_backend", "dspark_draft_topk", "prefill_context_kv_only")
# A published draft's block is a quarter of the model's, and must hold whole pages of 64 tokens.
_BLOCK_MULTIPLE = 256


def unsupported_with_speculation(vllm_config: VllmConfig) -> dict[str, bool]:
    """Names each option that does not go with `--speculative-config`, and says if it is given."""
    speculation, model = vllm_config.speculative_config, vllm_config.model_config
    if speculation is None:
        return {
            "--use-replayssm with no --speculative-config": vllm_config.cache_config.use_replayssm
        }
    asked = {
        "--pipeline-parallel-size": vllm_config.parallel_config.pipeline_parallel_size > 1,
        "enable_adaptive_verification": speculation.enable_adaptive_verification,
    }
    if speculation.use_dspark():
        asked |= _unsupported_with_dspark(vllm_config)
    elif speculation.speculator_config.uses_aux_hidden_states:
        asked[f"method {speculation.method}"] = True
    if current_platform.uses_standalone_cpu_model_runner():
        acceptance = speculation.rejection_sample_method
        on_a_cpu = {
            f"method {speculation.method}": speculation.method not in CPU_METHODS,
            f"rejection_sample_method {acceptance}": acceptance not in ("standard", "synthetic"),
            "--async-scheduling": bool(vllm_config.scheduler_config.async_scheduling),
            "--return-sampling-mask": model.return_sampling_mask,
            "--enable-trace-replay": model.enable_trace_replay,
            "--watermark-config": vllm_config.watermark_config is not None,
        }
        asked |= {f"{option} on a CPU": given for option, given in on_a_cpu.items()}
    return {f"--speculative-config with {option}": given for option, given in asked.items()}


def _unsupported_with_dspark(vllm_config: VllmConfig) -> dict[str, bool]:
    speculation = vllm_config.speculative_config
    ranks = speculation.draft_parallel_config.tensor_parallel_size
    asked = {
        f"quantization {speculation.quantization}": bool(speculation.quantization),
        "subfolder": bool(speculation.subfolder),
        f"draft_tensor_parallel_size {ranks}": (
            ranks != vllm_config.parallel_config.tensor_parallel_size
        ),
    }
    if current_platform.uses_standalone_cpu_model_runner():
        stored = speculation.kv_cache_dtype
        asked |= {
            f"kv_cache_dtype {stored} on a CPU": stored not in (None, "auto", *FP8_NAMES),
            **{f"{name} on a CPU": bool(getattr(speculation, name)) for name in _GPU_ONLY},
        }
    return asked


def prepare_for_draft(vllm_config: VllmConfig, plan: Plan) -> None:
    """Checks a DSpark draft's files, and picks a block size that its shorter blocks divide."""
    speculation, cache = vllm_config.speculative_config, vllm_config.cache_config
    check_draft(plan, speculation.model, speculation.revision)
    if not cache.user_specified_block_size:
        cache.block_size, cache.user_specified_block_size = _BLOCK_MULTIPLE, True


def replay_accepted_drafts(vllm_config: VllmConfig) -> None:
    """Has vLLM keep one state a sequence, and tell our backend how many drafts it accepted."""
    vllm_config.cache_config.use_replayssm = True
    # A captured step would not run the Python that keeps the drafts' inputs.
    vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
