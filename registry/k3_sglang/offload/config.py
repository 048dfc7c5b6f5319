"""Turns HiCache on with our backend, and refuses the flags that it cannot work with."""

import json
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.environ import envs

from k3_plugin.cache.api import PAGE_TOKENS, CacheSettings
from k3_plugin.errors import K3Error
from k3_plugin.serving.cache_identity import refuse_unsupported
from k3_plugin.serving.plan import Plan
from k3_plugin.serving.support import K31
from k3_sglang import logger
from k3_sglang.model_config import in_s3, is_url, stored_model
from k3_sglang.plan import STORAGE_BACKEND, storage_options

_REQUIRED = {
    "backend_name": STORAGE_BACKEND,
    "module_path": "k3_sglang.offload.backend",
    "class_name": "K3Storage",
    "interface_v1": 1,
    "hicache_storage_pass_prefix_keys": True,  # a record names the page before it
}
_PAGE_DTYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
# EAGLE and its kin file a page under pairs of tokens, and some put their layers in its pool.
_SPECULATION = (None, "NGRAM", "DSPARK", "DFLASH")


def why_storage_is_off(args: Any) -> str | None:
    """Says why this server runs without the tiered cache, although its command is a sound one."""
    for path in (args.model_path, args.speculative_draft_model_path):
        if is_url(path) and not in_s3(path):
            return f"It cannot fingerprint the weights at {path}. Serve them from a folder or S3."
    if args.disaggregation_mode != "decode":
        return None
    loss = "Its prefill servers store the prompts. To store the replies too,"
    if not args.disaggregation_decode_enable_radix_cache:
        return (
            f"SGLang gives a decode server no prefix cache. {loss} add "
            "--disaggregation-decode-enable-radix-cache."
        )
    state_free = envs.SGLANG_DECODE_STATE_FREE_RADIX.get()
    if state_free or (state_free is None and stored_model(args).architecture == K31):
        return (
            f"This decode server keeps no snapshots. {loss} set SGLANG_DECODE_STATE_FREE_RADIX=0."
        )
    return None


def report_storage_off(args: Any, reason: str) -> None:
    """Warns if K3_CACHE_DIR asked for the cache, and refuses if a flag did."""
    if storage_options(args):
        raise K3Error(f"The k3 storage backend cannot run. {reason}")
    if CacheSettings.from_environment():
        logger.warning("The tiered cache is OFF, although K3_CACHE_DIR is set. %s", reason)


def enable_storage(server_args: Any, plan: Plan) -> None:
    args, options = resolving_view(server_args), plan.host.cache_options
    if not options and (args.hicache_storage_backend or args.hicache_storage_backend_extra_config):
        raise K3Error("K3_CACHE_DIR is set, but the flags name another storage backend. Drop one.")
    if (args.dcp_size or 1) > 1:
        raise K3Error(
            "SGLang allows --dcp-size with no storage backend but its own file and Mooncake ones. "
            f"Drop --dcp-size {args.dcp_size} to use the tiered cache, or unset K3_CACHE_DIR."
        )
    refuse_unsupported(plan, _unsupported_flags(args))

    options = {"prefetch_threshold": PAGE_TOKENS, **(options or {}), **_REQUIRED}
    declare_resolution(
        server_args,
        "k3-plugin",
        enable_hierarchical_cache=True,
        hicache_storage_backend="dynamic",
        hicache_storage_backend_extra_config=json.dumps(options),
        hicache_host_memory_mode="cache",
        page_size=PAGE_TOKENS,
        **_defaults(args, plan.device_type == "cpu"),
    )


def _defaults(args: Any, on_cpu: bool) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    # SGLang's own limit, a second or so, would cut short most reads of a 449 MB snapshot.
    if args.hicache_storage_prefetch_policy == "timeout":
        defaults["hicache_storage_prefetch_policy"] = "wait_complete"
    if on_cpu:
        # Level 3 keeps a snapshot after each chunk too, which is worth it where prefill is slow.
        defaults["hybrid_cache_checkpoints_level"] = 3
        defaults |= {"hicache_io_backend": "direct", "hicache_mem_layout": "page_first_direct"}
        if args.hicache_ratio is None and not args.hicache_size:
            defaults["hicache_ratio"] = 1.0
    return defaults


def _unsupported_flags(args: Any) -> dict[str, object]:
    layout, kv_dtype = args.hicache_mem_layout, args.kv_cache_dtype
    algorithm = args.speculative_algorithm and args.speculative_algorithm.upper()
    return {
        "--disable-radix-cache": args.disable_radix_cache,
        f"--page-size {args.page_size}": args.page_size not in (None, PAGE_TOKENS),
        f"--hicache-mem-layout {layout}": layout not in ("page_first", "page_first_direct"),
        f"--kv-cache-dtype {kv_dtype}": kv_dtype not in _PAGE_DTYPES,
        # These two send states and pages in an order that the backend cannot pair up.
        "--hicache-host-memory-mode buffer_only": args.hicache_host_memory_mode == "buffer_only",
        "--hicache-write-policy write_back": args.hicache_write_policy == "write_back",
        f"--speculative-algorithm {algorithm}": algorithm not in _SPECULATION,
        # This opens a second backend, on pools of its own that hold no snapshots.
        "--disaggregation-decode-enable-offload-kvcache": (
            args.disaggregation_decode_enable_offload_kvcache
        ),
        "--enable-unified-memory": args.enable_unified_memory,
        "--enable-kv-cache-sharding": args.enable_kv_cache_sharding,
        "--enable-int8-mamba-checkpoint": args.enable_int8_mamba_checkpoint,
        "--enable-linear-replayssm": args.enable_linear_replayssm,
        "prefill context parallelism": (args.attn_cp_size or 1) > 1 or args.enable_prefill_cp,
        # SGLang would refuse these in the name of HiCache, which the operator never asked for.
        "--enable-lmcache": args.enable_lmcache,
        "--enable-unified-cache-external-linker": args.enable_unified_cache_external_linker,
        "--disaggregation-decode-allocation-policy prefill_complete": (
            args.disaggregation_decode_allocation_policy == "prefill_complete"
        ),
        "--disaggregation-decode-host-receive-threshold": (
            args.disaggregation_decode_host_receive_threshold < 1
        ),
        # With these, the checkpoint's fingerprint would not describe the weights that run.
        "--load-format dummy": args.load_format == "dummy",
        "--enable-lora": args.enable_lora or args.lora_paths,
        f"--quantization {args.quantization}": args.quantization,
        "--quantization-param-path": args.quantization_param_path,
    }
