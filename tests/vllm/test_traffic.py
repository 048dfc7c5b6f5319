"""Random chats never read, restore or save a wrong block, and each turn resumes after the last."""

import json

import pytest

from tests.hosts.process import run

pytestmark = pytest.mark.vllm
K3 = {"block_size": 5760}
SMALL = {"block_size": 256}
RECIPE = {"drafts": 8, "overlap": True}
SWEEP = [
    K3,
    K3 | {"overlap": True},
    K3 | {"drafts": 3, "on_gpu": False},
    K3 | RECIPE | {"stages": 2},
    K3 | RECIPE | {"checkpoint_alignment": None},
    SMALL | {"overlap": True, "stages": 3, "on_gpu": False},
    SMALL | {"overlap": True, "on_gpu": False, "tiers": False},
    SMALL | {"overlap": True, "retention": 256},
    SMALL | RECIPE | {"retention": None},
]


@pytest.mark.parametrize(
    ("setups", "seeds"),
    [([K3 | RECIPE], 3), pytest.param(SWEEP, 3, marks=pytest.mark.exhaustive)],
    ids=["the recipe", "a sweep"],
)
def test_with_room_and_with_preemptions_aborts_and_failed_loads(setups, seeds):
    cases = [setup | {"hostile": hostile} for setup in setups for hostile in (False, True)]
    status, log = run("vllm", "-m", "tests.vllm.traffic", seeds, json.dumps(cases), imported=True)
    assert status == 0, log
    for case, seen in zip(cases, json.loads(log.split("RESULT ")[1].splitlines()[0]), strict=True):
        assert "failure" not in seen, f"{case}: {seen['failure']}"
        assert not case["hostile"] or (seen["preemptions"] and seen["aborts"]), case
        assert not case.get("tiers", True) or (seen["loads"] and seen["replies saved"]), case
