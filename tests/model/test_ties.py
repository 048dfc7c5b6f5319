"""The comparison that the hosts' tests use forgives a router's near-tie, and nothing else."""

import pytest

from tests import checkpoints
from tests.hosts.expected import assert_right, reference_logprobs, tokens
from tests.hosts.options import Answer

PROMPT = tokens(1, 1)


def answer_of(folder):
    best = reference_logprobs(folder, PROMPT)[-1].max(-1)
    return Answer([best.indices.item()], [best.values.item()])


def with_third_place_decided_by(folder, margin):
    """In one layer the bias alone picks the experts. Expert 2 leads expert 3 by `margin`."""
    tensors, gate = (
        checkpoints.read_tensors(),
        f"{checkpoints.PREFIX}layers.1.block_sparse_moe.gate",
    )
    tensors[f"{gate}.weight"] *= 0
    bias = tensors[f"{gate}.e_score_correction_bias"].float()
    bias[:] = bias.new_tensor([0.9, 0.8, margin, 0, -0.1, -0.2, -0.3, -0.4])
    tensors[f"{gate}.e_score_correction_bias"] = bias
    return checkpoints.write(folder, tensors=tensors)


def test_the_other_expert_is_accepted_only_in_a_near_tie(tmp_path):
    near, clear, other = (
        with_third_place_decided_by(tmp_path / str(margin), margin)
        for margin in (1e-6, 1e-3, -1e-3)
    )
    assert_right(near, [PROMPT] * 2, [answer_of(clear), answer_of(other)])
    with pytest.raises(AssertionError):
        assert_right(clear, [PROMPT], [answer_of(other)])
