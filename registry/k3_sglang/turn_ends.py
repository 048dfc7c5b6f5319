"""Has SGLang keep a snapshot at the end of each prompt, and one at the end of each reply.

The first serves the same prompt again, or a next turn that drops the reply's reasoning. The second
serves a next turn that repeats the reply. SGLang itself keeps only a request's last snapshot, which
may be 256 tokens short of its end.
"""

import math
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution

from k3_plugin.cache.api import PAGE_TOKENS

_HOSTS_INTERVAL = 256
_EVERY_CHUNK = 3  # the checkpoint level that already keeps every snapshot
_ENDS_OF_A_TURN = 2


def keep_turn_ends(server_args: Any) -> None:
    """Sets the flags. Each scheduler then needs `compat.snapshots.keep_prompt_ends` too."""
    args, defaults = resolving_view(server_args), {}
    # Each snapshot of a reply overwrites an earlier one in place. Only the last enters the cache.
    interval = math.lcm(PAGE_TOKENS, args.page_size or 1)
    verified_at_once = args.speculative_num_draft_tokens or 0
    if args.mamba_track_interval == _HOSTS_INTERVAL and verified_at_once <= interval:
        defaults["mamba_track_interval"] = interval
    if args.hybrid_cache_checkpoints_level < _EVERY_CHUNK and not args.mamba_max_states_per_path:
        defaults["mamba_max_states_per_path"] = _ENDS_OF_A_TURN
    declare_resolution(server_args, "k3-plugin", **defaults)
