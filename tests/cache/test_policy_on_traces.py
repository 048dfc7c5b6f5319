"""Whole public traces, which take a minute. test_eviction.py has the policy's quick cases."""

import pytest

from k3_plugin.cache.admin.simulate import Sizes, hit_rate
from k3_plugin.cache.admin.traces import read_trace
from k3_plugin.cache.tiers.eviction import ConversationLru, Lru
from tests.reference_data import reference_file

pytestmark = pytest.mark.exhaustive
K3 = Sizes(512, 512 * 27_648, 449_372_160)


def test_the_policy_closes_a_third_of_the_gap_on_coding_agents():
    requests = read_trace(reference_file("traces/coding-agent.jsonl.gz"))
    lru, policy = (hit_rate(requests, K3, 128 << 30, kind) for kind in (Lru, ConversationLru))
    unbounded = hit_rate(requests, K3, 2**62, Lru)
    assert (round(lru, 3), round(unbounded, 3)) == (0.915, 0.961)  # from another simulator
    assert policy - lru >= (unbounded - lru) / 3


def test_the_policy_keeps_up_with_lru_where_prompts_return_to_a_document():
    requests = read_trace(reference_file("traces/mooncake-synthetic.jsonl.gz"))
    lru, policy = (hit_rate(requests, K3, 512 << 30, kind) for kind in (Lru, ConversationLru))
    assert policy >= lru - 0.005
