"""The host's own flags split the model over real processes."""

import pytest
import torch

from tests import checkpoints
from tests.checkpoints import TINY, WIDE, golden
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_golden


# The wide fixture's first stage is all KDA and its second all MLA.
@pytest.mark.parametrize(
    ("fixture", "tp", "pp", "ep"),
    [(WIDE, 2, 1, False), (WIDE, 1, 2, False), (WIDE, 2, 1, True), (TINY, 2, 2, False)],
    ids=["tp2", "pp2", "ep2", "tp2-pp2"],
)
def test_golden_cold_and_warm(host, tmp_path, fixture, tp, pp, ep):
    config, tensors = checkpoints.read_config(fixture), checkpoints.read_tensors(fixture)
    heads = config["text_config"]["linear_attn_config"]["num_heads"]
    for name in (name for name in tensors if name.endswith("A_log")):
        tensors[name][heads:] = torch.nan  # M7
    cases = golden(fixture)
    prompts = [case.prompt for case in cases]

    with Engine(host, checkpoints.write(tmp_path, config, tensors), tp=tp, pp=pp, ep=ep) as engine:
        engine.assert_served_by_plugin()
        ranks = engine.call("ranks")
        engine.forget()
        cold, warm = engine.generate(prompts, 16), engine.generate(prompts, 16)

    assert_golden(cases, cold)
    assert_golden(cases, warm)
    assert max(answer.cached for answer in warm) >= 64
    assert [(rank["tensor_ranks"], rank["expert_groups"]) for rank in ranks] == [
        (tp, tp if ep else 1)
    ] * (tp * pp)
    held = sorted(layer for rank in ranks for layer in rank["layers"])
    assert held == sorted(list(range(config["text_config"]["num_hidden_layers"])) * tp)
