"""Ways of running the model that must not change its answer."""

import pytest
import torch
from safetensors.torch import load_file

from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import checkpoints, kimi_linear
from tests.checkpoints import ODD, TINY, WIDE

GOLDEN = load_file(TINY / "golden.safetensors")
PROMPT = GOLDEN["input_ids"].tolist()
on_cpu_kernels = pytest.mark.parametrize("kernel_name", ["reference", "cpu"])


def logits_of(folder, tokens, kernel_name, dtype=torch.float32):
    return extend(Caches(open_model(folder, dtype, kernel_name)), {0: tokens})[0]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    "kernel_name", [pytest.param("reference", marks=pytest.mark.exhaustive), "cpu"]
)
def test_m4_cut_at_every_offset_then_decode(kernel_name):
    cuts = range(1, len(PROMPT))
    caches = Caches(open_model(TINY, torch.float32, kernel_name), len(PROMPT), len(PROMPT))
    extend(caches, {cut: PROMPT[:cut] for cut in cuts})
    decoded = extend(caches, {cut: [PROMPT[cut]] for cut in cuts})
    assert_same(torch.cat(list(decoded.values())), GOLDEN["logits"][1:])


@on_cpu_kernels
def test_m7_the_padding_of_a_log_is_never_read(kernel_name, tmp_path):
    tensors = checkpoints.read_tensors()
    for name in (name for name in tensors if name.endswith("A_log")):
        tensors[name][4:] = torch.nan
    folder = checkpoints.write(tmp_path, tensors=tensors)
    assert_same(logits_of(folder, PROMPT, kernel_name), GOLDEN["logits"])


@on_cpu_kernels
@pytest.mark.parametrize("released_config", [True, False], ids=["released", "save_pretrained"])
def test_kimi_linear_matches_transformers(kernel_name, tmp_path, released_config):
    theirs = kimi_linear.save_random_model(tmp_path, released_config)
    tokens = torch.randint(290, (90,)).tolist()
    assert_same(logits_of(tmp_path, tokens, kernel_name), kimi_linear.logits(theirs, tokens))


@on_cpu_kernels
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"attn_res_block_size": 1, "activation_situ_linear_beta": None, "num_shared_experts": 0},
        {"latent_moe_use_norm": False, "mla_use_output_gate": False, "moe_layer_freq": 2},
    ],
    ids=["odd", "blocks of one", "no extras"],
)
def test_other_shapes_match_mlx_lm(kernel_name, tmp_path, changes):
    mx = pytest.importorskip("mlx.core")
    from mlx_lm.utils import load_model

    folder = checkpoints.write(tmp_path, checkpoints.read_config(**ODD | changes))
    theirs, _ = load_model(folder)
    theirs.set_dtype(mx.float32)
    mx.disable_compile()
    expected = torch.tensor(theirs(mx.array([PROMPT[:40]]))[0].tolist())
    assert_same(logits_of(folder, PROMPT[:40], kernel_name), expected)


@pytest.mark.parametrize(
    "fixture", [pytest.param(TINY, marks=pytest.mark.exhaustive), WIDE], ids=lambda path: path.name
)
def test_bf16_is_as_close_to_fp32_as_plain_torch(fixture):
    """By the median over tokens, since any bf16 run now and then picks another expert."""
    prompts = dict(enumerate(torch.randint(500, (24, 48)).tolist()))

    def logits(kernel_name, dtype):
        caches = Caches(open_model(fixture, dtype, kernel_name), len(prompts), 48)
        return torch.cat(list(extend(caches, prompts).values()))

    exact = logits("reference", torch.float32)
    ours, plain = (
        (logits(name, torch.bfloat16) - exact).norm(dim=1).median() for name in ("cpu", "reference")
    )
    assert 0 < ours < 1.1 * plain
