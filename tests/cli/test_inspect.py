import math

import pytest
import torch
from safetensors.torch import load_file

from demo import MODEL
from tests import checkpoints
from tests.checkpoints import PREFIX, TINY
from tests.cli.reports import Page

GOLDEN = load_file(TINY / "golden.safetensors")
TOKENS = GOLDEN["input_ids"].tolist()


@pytest.fixture
def inspect(k3, tmp_path):
    return lambda *arguments: k3("inspect", *arguments, "--output", tmp_path / "page.html")


def test_attn_res_weights_follow_from_moonshots_running_sums(inspect):
    _, seen = inspect(TINY, "--tokens", *TOKENS)
    tensors, sums = checkpoints.read_tensors(), GOLDEN["prefix_sum_after_layer"].double()
    embedding = tensors[f"{PREFIX}embed_tokens.weight"][TOKENS].double()
    sites = {(site["layer"], site["site"]): site["weights"] for site in seen["attn_res"]}
    assert len(sites) == 2 * 9 + 1
    for place, name, sources in (
        ((2, "attention"), "layers.2.self_attention_res", [embedding, sums[1]]),
        ((6, "attention"), "layers.6.self_attention_res", [embedding, sums[3], sums[5]]),
        ((None, "head"), "output_attn_res", [embedding, sums[3], sums[7], sums[8]]),
    ):
        v = torch.stack(sources, 1)
        normed = v / (v.square().mean(-1, keepdim=True) + 1e-5).sqrt()
        normed *= tensors[f"{PREFIX}{name}_norm.weight"]
        weights = (normed @ tensors[f"{PREFIX}{name}_proj.weight"][0].double()).softmax(-1)
        assert sites[place] == pytest.approx(weights.mean(0).tolist(), abs=1e-4)


def test_a_known_decay_and_a_known_load(inspect, tmp_path):
    tensors, at = checkpoints.read_tensors(), f"{PREFIX}layers.1"
    spans = torch.tensor([1.0, 10, 100, 1000])
    tensors[f"{at}.self_attn.f_b_proj.weight"].zero_()
    tensors[f"{at}.self_attn.A_log"].zero_()
    # The log-decay is -5 σ(bias), and a span its reciprocal. One channel a head is twice as slow.
    by_channel = spans[:, None] * torch.tensor([1.0] * 15 + [2.0])
    tensors[f"{at}.self_attn.dt_bias"] = (1 / (5 * by_channel)).logit().flatten()
    tensors[f"{at}.block_sparse_moe.gate.e_score_correction_bias"][[1, 4, 6]] = 9

    _, seen = inspect(checkpoints.write(tmp_path, tensors=tensors), "--tokens", *range(20))
    assert [layer["layer"] for layer in seen["kda"]] == [0, 1, 2, 4, 5, 6]
    kept = [(15 * math.exp(-1 / n) + math.exp(-0.5 / n)) / 16 for n in spans.tolist()]
    assert seen["kda"][1]["retention"] == pytest.approx(kept, rel=1e-4)
    assert seen["kda"][1]["median_span"] == pytest.approx(spans.tolist(), rel=1e-4)
    assert seen["kda"][1]["longest_span"] == pytest.approx((2 * spans).tolist(), rel=1e-4)
    assert seen["experts"][0] == {"layer": 1, "load": [0, 20, 0, 0, 20, 0, 20, 0]}
    assert "1,000" in Page(tmp_path / "page.html").text


def test_it_runs_with_the_servers_numerics(inspect, monkeypatch, tmp_path):
    _, exact = inspect(TINY, "--tokens", *TOKENS)
    monkeypatch.setenv("K3_PROJECTIONS", "int8")
    _, rounded = inspect(TINY, "--tokens", *TOKENS, "--deterministic")
    assert ", deterministic, int8 projections" in Page(tmp_path / "page.html").text
    before, after = (seen["kda"][0]["retention"] for seen in (exact, rounded))
    assert before != after == pytest.approx(before, rel=0.01)


def test_a_full_disk_is_named(inspect, tmp_path):
    (tmp_path / "page.html").symlink_to("/dev/full")
    status, message = inspect(TINY, "--tokens", 1)
    assert (status, "No space left on device" in message) == (2, True)


def test_the_prompt_stays_text(inspect, tmp_path):
    prompt = '</div><script>alert("é 猫 🙂")</script> &amp; <img src=x onerror=y> <|end_of_msg|>'
    (folder := tmp_path / "<b>model").symlink_to(MODEL)
    status, seen = inspect(folder, "--prompt", prompt)
    page = Page(tmp_path / "page.html")
    page.assert_inert()
    assert status == 0
    assert prompt in page.text
    assert f"Inside {folder}" in page.text
    assert page.tags.count("table") == 4
    assert max(seen["tokens"]) < len((MODEL / "tiktoken.model").read_text().splitlines())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([TINY, "--prompt", "hello"], "give the prompt as --tokens"),
        ([TINY, "--tokens", 1, 512], "512 is not from 0 to 511"),
        ([MODEL, "--prompt", ""], "empty"),
    ],
)
def test_bad_input(inspect, arguments, cause):
    status, message = inspect(*arguments)
    assert (status, cause in message) == (2, True)
