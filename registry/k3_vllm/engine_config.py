"""Checks and completes vLLM's configuration for our model, before any worker starts."""

import math
import os
from contextlib import suppress
from pathlib import Path

from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode, ModelConfig, ParallelConfig, VllmConfig
from vllm.platforms import current_platform

from k3_plugin.chat.pictures import MAX_PIXELS
from k3_plugin.chat.vocabulary import holds_kimi_linear_vocabulary, holds_vocabulary
from k3_plugin.checkpoint.folder import INDEX, lacks_tokenizer, locate
from k3_plugin.errors import K3Error
from k3_plugin.model.config import K3Config
from k3_plugin.serving.choices import choose
from k3_plugin.serving.memory import prefill_chunk
from k3_plugin.serving.plan import Plan
from k3_plugin.serving.support import ARCHITECTURES, refuse_for_our_model
from k3_plugin.serving.vision import Vision, vision_problem
from k3_plugin.system.machine import available_bytes
from k3_vllm import compat, logger
from k3_vllm.plan import FP8_NAMES, stored_model
from k3_vllm.speculation import (
    prepare_for_draft,
    replay_accepted_drafts,
    unsupported_with_speculation,
)

# A cache block holds thousands of tokens at K3's widths. Hits land on multiples of this instead.
PREFIX_MATCH_UNIT = 16
TOKENIZER_MODE, KIMI_LINEAR_TOKENIZER_MODE = "k3_plugin", "k3_plugin_kimi_linear"


def read_vision(model_config: ModelConfig) -> Vision:
    return Vision.read(_model_folder(model_config), model_config.hf_config.to_dict())


def _model_folder(model_config: ModelConfig, weights: bool = False) -> Path:
    name, revision = model_config.model, model_config.revision
    return locate(name, revision, token=model_config.hf_token, weights=weights)


def adapt_model_config(model_config: ModelConfig) -> None:
    _make_room_for_index_keys(model_config)
    if model_config.quantization not in (None, "mxfp4", "compressed-tensors"):
        raise K3Error(
            f"--quantization {model_config.quantization} is not supported: k3-plugin runs the "
            "weights as they are stored. Drop the flag."
        )
    compat.hide_quantization(model_config)
    if not model_config.skip_tokenizer_init and lacks_tokenizer(model_config.tokenizer):
        logger.info("%s has no tokenizer, so prompts must be token ids", model_config.tokenizer)
        model_config.skip_tokenizer_init = True
    if not model_config.skip_tokenizer_init and model_config.tokenizer_mode in ("kimi_k3", "auto"):
        name, revision = model_config.tokenizer, model_config.tokenizer_revision
        folder = locate(name, revision, token=model_config.hf_token, weights=False)
        if model_config.tokenizer_mode == "kimi_k3" and holds_vocabulary(folder):
            model_config.tokenizer_mode = TOKENIZER_MODE
        elif holds_kimi_linear_vocabulary(folder):
            model_config.tokenizer_mode = KIMI_LINEAR_TOKENIZER_MODE
    if model_config.multimodal_config and not model_config.multimodal_config.language_model_only:
        _offer_images(model_config)


def _make_room_for_index_keys(model_config: ModelConfig) -> None:
    """Widens the MLA rows for Kimi K3.1, whose index keys we cache inside them."""
    raw = model_config.hf_config.to_dict()
    if not K3Config.from_dict(raw).mla.indexer:
        return
    # vLLM has dropped the options that it does not know. They must be refused, not ignored.
    stored = compat.stored_config(model_config)
    text, stored_text = raw.get("text_config", raw), stored.get("text_config", stored)
    text["dsa_config"] = (stored_text.get("dsa_config") or {}) | text["dsa_config"]
    compat.set_row_width(model_config, K3Config.from_dict(raw).mla.cache_width)


def _offer_images(model_config: ModelConfig) -> None:
    folder = _model_folder(model_config)
    if not (folder / INDEX).exists():  # then only the weights say whether there is a tower
        with suppress(K3Error):
            folder = _model_folder(model_config, weights=True)
    if reason := vision_problem(folder, model_config.hf_config.to_dict()):
        logger.info("Images are not served. %s", reason)
        model_config.multimodal_config.language_model_only = True
    # vLLM checks this before it decodes a file. Its Rust frontend will not start if it is set.
    if not envs.VLLM_USE_RUST_FRONTEND:
        os.environ.setdefault("VLLM_MAX_IMAGE_PIXELS", str(MAX_PIXELS))


def adapt_engine_config(vllm_config: VllmConfig, plan: Plan) -> None:
    _refuse_unsupported(vllm_config)
    if Path(plan.model.name).is_dir():  # a hub model is downloaded by the workers
        plan.model.check_weights()
    _prefer_fine_hits(vllm_config)
    _capture_only_decodes(vllm_config)
    if vllm_config.speculative_config:
        replay_accepted_drafts(vllm_config)
        if vllm_config.speculative_config.use_dspark():
            prepare_for_draft(vllm_config, plan)
    if plan.device_type == "cpu":
        _schedule_for_cpu(vllm_config)


def _refuse_unsupported(vllm_config: VllmConfig) -> None:
    model, cache = vllm_config.model_config, vllm_config.cache_config
    parallel, load_format = vllm_config.parallel_config, vllm_config.load_config.load_format
    images = model.multimodal_config
    native = ("auto", str(model.dtype).removeprefix("torch."))
    asked = {
        f"--load-format {load_format}": load_format not in ("auto", "hf", "safetensors"),
        f"--kv-cache-dtype {cache.cache_dtype}": cache.cache_dtype not in native + FP8_NAMES,
        "--kv-cache-dtype-skip-layers": bool(cache.kv_cache_dtype_skip_layers),
        f"--mamba-cache-dtype {cache.mamba_cache_dtype}": cache.mamba_cache_dtype not in native,
        f"--mamba-ssm-cache-dtype {cache.mamba_ssm_cache_dtype}": (
            cache.mamba_ssm_cache_dtype not in ("auto", "float32", "bfloat16")
        ),
        f"--runner {model.runner_type}": model.runner_type != "generate",
        "--enable-mm-embeds": bool(images and images.enable_mm_embeds),
        "--mm-encoder-only": bool(images and images.mm_encoder_only),
        "--enable-lora": vllm_config.lora_config is not None,
        "--enable-eplb": parallel.enable_eplb,
        "--decode-context-parallel-size": parallel.decode_context_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-expert-parallel with --data-parallel-size": (
            parallel.enable_expert_parallel and parallel.data_parallel_size > 1
        ),
        **unsupported_with_speculation(vllm_config),
    }
    refuse_for_our_model([flag for flag, given in asked.items() if given], "vLLM")


def _prefer_fine_hits(vllm_config: VllmConfig) -> None:
    cache = vllm_config.cache_config
    if cache.enable_prefix_caching:
        if cache.prefix_match_unit is None:
            cache.prefix_match_unit = math.gcd(PREFIX_MATCH_UNIT, cache.block_size)
        # Else requests that share less than a block, such as a system prompt, would never hit.
        cache.enable_mamba_shared_prefix_checkpoint = True


def chunk_for_cpu(model_config: ModelConfig, parallel: ParallelConfig) -> int:
    """Returns the prefill chunk that this machine's memory allows, or 0 to keep vLLM's."""
    # Each machine would choose a size of its own.
    if model_config.architecture not in ARCHITECTURES or parallel.nnodes > 1:
        return 0
    config, ranks = stored_model(model_config).config, parallel.world_size_across_dp
    numerics = choose("cpu").numerics
    return prefill_chunk(config, numerics, model_config.dtype, available_bytes(), ranks)


def _schedule_for_cpu(vllm_config: VllmConfig) -> None:
    scheduler = vllm_config.scheduler_config
    if scheduler.async_scheduling is None:  # the cores that would schedule ahead are busy
        scheduler.async_scheduling = False
    stages = vllm_config.parallel_config.pipeline_parallel_size
    if stages > 1 and current_platform.uses_standalone_cpu_model_runner():
        # This runner hands a sampled token to the first stage `stages` steps later. Only
        # AsyncScheduler waits that long before the request's next decode.
        from vllm.v1.core.sched.async_scheduler import AsyncScheduler

        default = f"{AsyncScheduler.__module__}.{AsyncScheduler.__name__}"
        scheduler.scheduler_cls = scheduler.scheduler_cls or default
        if not issubclass(scheduler.get_scheduler_cls(), AsyncScheduler):
            raise K3Error(
                "With --pipeline-parallel-size on a CPU, --scheduler-cls must extend vLLM's "
                "AsyncScheduler. Any other would give wrong tokens."
            )


def _capture_only_decodes(vllm_config: VllmConfig) -> None:
    """Turns off compilation and piecewise graphs, as the kernels are already fused."""
    compilation = vllm_config.compilation_config
    asked = compilation.cudagraph_mode
    compilation.mode = CompilationMode.NONE
    if asked != CUDAGraphMode.NONE:
        compilation.cudagraph_mode = CUDAGraphMode.FULL_DECODE_ONLY
    if asked not in (None, compilation.cudagraph_mode):
        logger.warning("k3-plugin captures only decodes, so cudagraph_mode %s is ignored", asked)
