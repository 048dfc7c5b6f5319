"""Checkpoints as other people make them: requantised by llmcompressor, or pruned."""

import pytest
import torch

from k3_kernels.formats import Matrix
from k3_kernels.pages import mapped_files
from k3_plugin.checkpoint.folder import read_json
from k3_plugin.checkpoint.reader import Checkpoint
from k3_plugin.model.config import K3Config
from k3_plugin.model.parallel import GroupRank, Placement
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import kimi_linear
from tests.model.test_sharding import PROMPT, match_logits
from tests.quantized import NAMES, WRITTEN, with_twin
from tests.ranks import run_ranks

TOKENS = (PROMPT % 290).tolist()
pytestmark = pytest.mark.filterwarnings("ignore:A dense weight in")


def open_checkpoint(folder):
    return Checkpoint(folder, K3Config.from_dict(read_json(folder / "config.json")))


def logits_of(folder, kernel_name, tokens=TOKENS, device="cpu"):
    """A prefill, and then two decode steps."""
    caches = Caches(open_model(folder, torch.float32, kernel_name, device=device))
    steps = [tokens[:-2], tokens[-2:-1], tokens[-1:]]
    return torch.cat([extend(caches, {0: step})[0] for step in steps]).cpu()


@pytest.mark.parametrize("name", [*NAMES, "pruned"])
@pytest.mark.exhaustive_with(kernel_name="reference")
@pytest.mark.exhaustive_with(kernel_name="triton")
def test_it_computes_what_its_plain_twin_does(kernel_name, device, tmp_path, name):
    folder, twin = with_twin(name, tmp_path)
    tokens = TOKENS[:6] if kernel_name == "triton" else TOKENS
    if name.startswith("linear"):
        theirs = pytest.importorskip("transformers").KimiLinearForCausalLM
        expected = kimi_linear.logits(theirs.from_pretrained(twin, dtype=torch.float32), tokens)
    else:
        expected = logits_of(twin, "reference", tokens)
    actual = logits_of(folder, kernel_name, tokens, device)
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "format", "dense_too"),
    [
        ("k3-nvfp4", "NVFP4", True),
        ("k3-int4-zeros", "int4 (groups of 32, zero points)", True),
        ("linear-gptq", "int4 (groups of 32)", False),
        ("linear-gptq-reordered", "int4 (groups of 32, zero points, activation order)", True),
    ],
)
def test_the_weights_stay_packed_and_mapped(name, format, dense_too):
    folder = WRITTEN / name
    checkpoint = open_checkpoint(folder)
    weights = {name: checkpoint.read(name, part) for name, part in checkpoint.slices().items()}
    spans = [m.span for m in mapped_files() if m.file == folder / "model.safetensors"]
    for module in ("block_sparse_moe.experts.3.w2", *["self_attn.o_proj"] * dense_too):
        matrix = weights[f"layers.1.{module}.weight"]
        assert str(matrix.format) == format
        assert all(any(part.data_ptr() in span for span in spans) for part in matrix.tensors())
    assert isinstance(weights["layers.1.self_attn.o_proj.weight"], Matrix) == dense_too


@pytest.mark.parametrize("name", ["k3-int4-zeros", "k3-nvfp4"])
def test_a_dense_weight_that_is_cut_inside_a_group_is_decoded_and_says_so(tmp_path, name):
    weight, rank = "layers.0.mlp.down_proj.weight", Placement(range(1), GroupRank(2, 4))
    packed, plain = map(open_checkpoint, with_twin(name, tmp_path))
    with pytest.warns(UserWarning, match="is held in fp32"):
        ours = packed.read(weight, packed.slices(rank)[weight])
    assert torch.equal(ours, plain.read(weight, plain.slices(rank)[weight]))


@pytest.mark.cpu_kernels
@pytest.mark.exhaustive
def test_two_ranks_split_every_expert_or_share_them_out(tmp_path):
    cases = []
    for name in ("k3-nvfp4", "k3-int4-zeros", "pruned"):
        folder, twin = with_twin(name, tmp_path)
        expected = logits_of(twin, "reference", PROMPT.tolist())
        cases += [(folder, 9, groups, expected) for groups in (1, 2)]
    assert run_ranks(2, match_logits, tmp_path, cases) == [0] * 2
