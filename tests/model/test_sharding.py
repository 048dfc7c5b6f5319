"""The model alone, split over real processes and into pipeline stages."""

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from safetensors.torch import load_file

from k3_kernels.kernel_set import load_kernels
from k3_plugin import K3Error
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import Collectives, GroupRank, Placement, check_degrees
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import checkpoints
from tests.checkpoints import ODD, TINY

GOLDEN = load_file(TINY / "golden.safetensors")
PROMPT = GOLDEN["input_ids"]
CPU = torch.device("cpu")


def load(folder, placement, collectives=None):
    config = K3Config.from_dict(read_json(folder / "config.json"))
    kernels = load_kernels("cpu", CPU)
    return load_model(folder, config, kernels, CPU, torch.float32, placement, collectives)


@pytest.mark.parametrize("cut", range(1, 9))
def test_m8_a_pipeline_cut_at_every_layer(cut):
    first, last = load(TINY, Placement(range(cut))), load(TINY, Placement(range(cut, 9)))
    passed = first(first.embed(PROMPT), Caches(first).advance({0: len(PROMPT)}))
    assert passed.bank.shape == (len(PROMPT), (cut + 3) // 4, 64)
    expected = GOLDEN["prefix_sum_after_layer"][cut - 1]
    torch.testing.assert_close(passed.running_sum, expected, atol=2e-4, rtol=0)

    logits = last.head(last(passed, Caches(last).advance({0: len(PROMPT)})))
    torch.testing.assert_close(logits, GOLDEN["logits"], atol=2e-4, rtol=0)


@pytest.mark.parametrize("rank", range(2))
@pytest.mark.parametrize("id_", [-5, 999_999])
def test_an_id_that_no_rank_holds_is_never_embedded_as_zeros(rank, id_):
    alone = Collectives(lambda x: x, lambda x: x)
    model = load(TINY, Placement(range(1), GroupRank(rank, 2)), alone)
    with pytest.raises(IndexError):
        model.embed(torch.tensor([1, id_]))


def run_rank(rank, ranks, rendezvous, cases):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=ranks)

    def all_reduce(x):
        dist.all_reduce(x)
        return x

    def gather_columns(x):
        parts = [torch.empty_like(x) for _ in range(ranks)]
        dist.all_gather(parts, x)
        return torch.cat(parts, dim=1)

    for folder, layers, expert_groups, expected in cases:
        placement = Placement(range(layers), GroupRank(rank, ranks), expert_groups)
        model = load(folder, placement, Collectives(all_reduce, gather_columns))
        logits = extend(Caches(model), {0: PROMPT.tolist()})[0]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=0)
    dist.destroy_process_group()


def run_ranks(ranks, folder, cases):
    """Forks the ranks from one process, so that torch is imported once and not by each."""
    mp.set_forkserver_preload([__name__])
    arguments = ranks, folder / "rendezvous", cases
    mp.start_processes(run_rank, arguments, nprocs=ranks, start_method="forkserver")


def test_m7_four_ranks_with_nan_in_the_padding_of_a_log(tmp_path):
    tensors = checkpoints.read_tensors()
    for name in (name for name in tensors if name.endswith("A_log")):
        tensors[name][4:] = torch.nan
    folder = checkpoints.write(tmp_path / "model", tensors=tensors)
    cases = [(folder, 9, expert_groups, GOLDEN["logits"]) for expert_groups in (2, 4)]
    run_ranks(4, tmp_path, cases)


def test_three_ranks_and_a_vocabulary_that_does_not_divide(tmp_path):
    folder = checkpoints.write(tmp_path / "model", checkpoints.read_config(**ODD))
    whole = extend(Caches(open_model(folder, torch.float32, "reference")), {0: PROMPT.tolist()})[0]
    cases = [(folder, 5, expert_groups, whole) for expert_groups in (1, 3)]
    run_ranks(3, tmp_path, cases)


@pytest.mark.parametrize(
    ("degrees", "message"),
    [
        ({"tensor": 3}, r"size 3 does not divide the model's 4 heads\. Use one of \[1, 2, 4\]"),
        ({"tensor": 4}, r"multiples of 32\. Use a tensor-parallel size in \[1, 2\]"),
        ({"tensor": 4, "expert_groups": 4}, r"the model's 6 experts.*Use one of \[1, 2\]"),
        ({"tensor": 1, "stages": 10}, r"more than the model's 9 layers\. Use 1 to 9"),
    ],
)
def test_a_bad_degree_is_refused_with_the_good_ones(degrees, message):
    with pytest.raises(K3Error, match=message):
        check_degrees(K3Config.from_dict(checkpoints.read_config(num_experts=6)), **degrees)
