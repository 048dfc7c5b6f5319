"""Checks and completes SGLang's arguments for speculative decoding with our model."""

from typing import Any

from k3_sglang.speculation.dspark import unsupported_with_dspark, uses_dspark

_HOSTS_BREADTH = 10


def unsupported_with_speculation(args: Any, on_cpu: bool) -> list[str]:
    """Names the given options that do not go with `--speculative-algorithm`."""
    if not (algorithm := args.speculative_algorithm):
        return []
    if algorithm.upper() not in ("NGRAM", "DSPARK"):
        return [f"--speculative-algorithm {algorithm}"]
    trees = args.speculative_ngram_max_bfs_breadth not in (1, _HOSTS_BREADTH)
    thresholds = args.speculative_accept_threshold_single, args.speculative_accept_threshold_acc
    asked = {
        "--pp-size": args.pp_size > 1,
        "--speculative-ngram-max-bfs-breadth above 1 (drafts are chains, not trees)": trees,
        "--speculative-ngram-min-bfs-breadth above 1": args.speculative_ngram_min_bfs_breadth > 1,
        "--speculative-adaptive": args.speculative_adaptive,
        "an accept threshold below 1 on a CPU": on_cpu and min(thresholds) < 1,
    }
    if uses_dspark(args):
        asked |= unsupported_with_dspark(args, on_cpu)
    return [f"--speculative-algorithm with {option}" for option, given in asked.items() if given]


def speculation_defaults(args: Any) -> dict[str, Any]:
    if not args.speculative_algorithm:
        return {}
    return {
        "speculative_ngram_max_bfs_breadth": 1,
        # Our backend always replays the accepted tokens, and needs none of SGLang's buffers for it.
        "enable_linear_replayssm_spec": False,
        # A captured step would not run the Python that keeps the drafts' inputs.
        "disable_decode_cuda_graph": True,
    }
