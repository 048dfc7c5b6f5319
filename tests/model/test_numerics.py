"""What the options that change the numbers refuse, and how ranks add in the deterministic mode."""

from itertools import pairwise

import pytest
import torch

from k3_plugin import K3Error
from k3_plugin.model.parallel import Collectives
from k3_plugin.serving import rounding
from k3_plugin.serving.choices import choose
from k3_plugin.serving.numerics import Numerics
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import k31
from tests.checkpoints import TINY


def test_m10_three_ranks_add_in_one_order():
    """In fp32 the order of these terms decides whether the 1 survives."""
    parts = [torch.full((5, 4), value) for value in (2.0**24, 1.0, -(2.0**24))]
    host = Collectives(all_reduce=None, gather_columns=lambda _: torch.cat(parts, dim=1))
    ordered = Numerics(deterministic=True).collectives(host, 3)
    assert ordered.all_reduce(parts[1]).equal(torch.zeros(5, 4))
    assert Numerics().collectives(host, 3) is host


@pytest.mark.parametrize("fp8", [False, True], ids=["exact pages", "fp8 pages"])
def test_m10_k31_past_its_top_k(tmp_path, dtype, fp8):
    model = open_model(k31.write(tmp_path), dtype, numerics=Numerics(deterministic=True))
    prompt, other = torch.randint(500, (2, 150)).tolist()
    assert model.config.mla.indexer.top_k < 100
    caches = Caches(model, 3, numerics=Numerics(fp8_pages=fp8))
    alone = extend(caches, {0: prompt})[0]
    cuts = pairwise([0, 1, 40, 41, 107, 148, 149, 150])
    pieces = [extend(caches, {2: other[a:b], 1: prompt[a:b]})[1] for a, b in cuts]
    assert torch.cat(pieces).equal(alone)


def test_only_the_cpu_kernels_are_deterministic():
    with pytest.raises(K3Error, match="Only the cpu kernels have a deterministic mode"):
        open_model(TINY, kernels="reference", numerics=Numerics(deterministic=True))


@pytest.mark.parametrize(
    "option", [Numerics("int8"), Numerics("int4"), Numerics(deterministic=True)]
)
def test_a_gpu_is_refused(option):
    with pytest.raises(K3Error, match="only on a CPU"):
        option.check_device("cuda")


def test_int8_that_would_not_fit_is_refused_before_it_loads(monkeypatch):
    monkeypatch.setattr(rounding, "available_bytes", lambda: 1000)
    with pytest.raises(K3Error, match=r"int8 needs .* GiB of memory"):
        open_model(TINY, numerics=Numerics("int8"))


def test_a_misspelt_setting_is_named(monkeypatch):
    monkeypatch.setenv("K3_PROJECTIONS", "int2")
    with pytest.raises(K3Error, match=r"K3_PROJECTIONS='int2' is not valid.*exact, int8, int4"):
        choose("cpu")
