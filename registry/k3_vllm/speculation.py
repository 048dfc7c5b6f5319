"""Checks and completes vLLM's configuration for speculative decoding with our model."""

from vllm.config import CUDAGraphMode, VllmConfig
from vllm.platforms import current_platform

# Those whose drafter runs on a CPU. vLLM's own need Triton.
CPU_METHODS = ("ngram", "ngram_gpu")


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


def replay_accepted_drafts(vllm_config: VllmConfig) -> None:
    """Has vLLM keep one state a sequence, and tell our backend how many drafts it accepted."""
    vllm_config.cache_config.use_replayssm = True
    # A captured step would not run the Python that keeps the drafts' inputs.
    vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
