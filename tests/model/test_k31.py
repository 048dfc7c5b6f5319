"""Kimi K3.1 with no host, against llama.cpp's output and against the formulas in fp64."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from k3_kernels.kernel_set import load_kernels
from k3_plugin.model.parallel import Placement
from k3_plugin.serving.loading import load_model
from k3_plugin.serving.standalone import Caches, extend, open_model
from tests import checkpoints, k31
from tests.checkpoints import ODD, PREFIX, TINY
from tests.k31 import TOP_K
from tests.kernels import oracles
from tests.kernels.checks import assert_close, exact

RUN = k31.recorded()
TOKENS = RUN["tokens"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return k31.write(tmp_path_factory.mktemp("k31"))


def assert_as_recorded(logits):
    best = logits.log_softmax(-1).max(-1)
    assert best.indices.tolist() == RUN["best"][: len(logits)]
    assert best.values.tolist() == pytest.approx(RUN["logprobs"][: len(logits)], abs=3e-4)


@pytest.mark.parametrize("kernel_name", ["reference", "cpu"])
@pytest.mark.parametrize("cuts", [[], [39, 40, 41, 42, 170], [40, 300, *range(301, 307)]], ids=str)
def test_every_position_is_as_in_llama_cpp(folder, kernel_name, cuts):
    caches = Caches(open_model(folder, torch.float32, kernel_name))
    chunks = torch.tensor(TOKENS).tensor_split(cuts)
    assert_as_recorded(torch.cat([extend(caches, {0: chunk.tolist()})[0] for chunk in chunks]))


def test_in_a_batch_of_short_long_and_decoding_sequences(folder):
    caches = Caches(open_model(folder, torch.float32, "cpu"), slots=3)
    logits = {0: [], 1: [], 2: []}
    for counts in ({0: 100, 1: 5}, {0: 1, 1: 1, 2: 30}, {1: 90, 2: 1, 0: 1}, {0: 1, 1: 1, 2: 1}):
        batch = {slot: TOKENS[caches.lengths[slot] :][:count] for slot, count in counts.items()}
        for slot, values in extend(caches, batch).items():
            logits[slot].append(values)
    for parts in logits.values():
        assert_as_recorded(torch.cat(parts))


def test_across_a_pipeline_cut(folder):
    config, cpu = open_model(folder).config, torch.device("cpu")
    first, last = (
        load_model(folder, config, load_kernels("cpu", cpu), cpu, torch.float32, Placement(layers))
        for layers in (range(8), range(8, 9))
    )
    passed = first(first.embed(torch.tensor(TOKENS)), Caches(first).advance({0: len(TOKENS)}))
    assert_as_recorded(last.head(last(passed, Caches(last).advance({0: len(TOKENS)}))))


def test_it_is_moonshots_dense_k3_up_to_top_k_and_not_after(folder):
    dense = load_file(TINY / "golden.safetensors")
    caches = Caches(open_model(folder, torch.float32, "cpu"))
    error = (extend(caches, {0: dense["input_ids"].tolist()})[0] - dense["logits"]).abs().amax(1)
    assert error[:TOP_K].max() < 2e-4
    assert error[TOP_K:].min() > 2e-3
    assert error.max() > 1


def test_a_decode_is_sparse_whatever_length_a_graph_captured(folder):
    model = open_model(folder, torch.float32, "cpu")
    caches = Caches(model)
    prefill = extend(caches, {0: TOKENS[:200]})[0]
    step = caches.advance({0: 1})
    step = replace(step, sequences=replace(step.sequences, max_length=1))
    decode = model.head(model(model.embed(torch.tensor(TOKENS[200:201])), step))
    assert_as_recorded(torch.cat([prefill, decode]))


def sparse_layer(x, tensors, top_k):
    """Layer 0 of the odd model, one token at a time."""

    def weight(name):
        return exact(tensors[f"{PREFIX}layers.0.self_attn.{name}"])

    def project(name, values):
        return values @ weight(f"{name}.weight").T

    x, rank = exact(x), ODD["kv_lora_rank"]
    narrow = oracles.norm(project("q_a_proj", x), weight("q_a_layernorm.weight"), 1e-6)
    latent = project("kv_a_proj_with_mqa", x)
    latent[:, :rank] = oracles.norm(latent[:, :rank], weight("kv_a_layernorm.weight"), 1e-6)
    key = project("indexer.wk", x)
    key = (key - key.mean(1, True)) / (key.var(1, False, True) + ODD["rms_norm_eps"]).sqrt()
    key = key * weight("indexer.k_norm.weight") + weight("indexer.k_norm.bias")
    probes = project("indexer.wq_b", narrow).view(len(x), -1, key.shape[1])
    scores = torch.einsum("tj,tjs->ts", project("indexer.weights_proj", x), (probes @ key.T).relu())

    query, gate = project("q_b_proj", narrow).view(len(x), 1, 6, -1), project("g_proj", x)[:, None]
    kv_b, heads = weight("kv_b_proj.weight").view(6, -1, rank), []
    for t in range(len(x)):
        picked = sorted(range(t + 1), key=lambda s, t=t: (scores[t, s], s))[-top_k:]
        heads.append(oracles.mla(query[t], latent[picked], kv_b, gate[t], ODD["qk_nope_head_dim"]))
    return project("o_proj", torch.cat(heads))


def test_a_layer_of_odd_sizes_follows_the_formulas(tmp_path, kernel_name, device):
    """With two heads a quarter of the scores are 0, and `wk` is so small that ε counts."""
    sizes = {"index_topk": 5, "index_num_heads": 2, "index_head_dim": 11}
    config = k31.as_k31(checkpoints.read_config(**ODD), **sizes)
    tensors = checkpoints.random_tensors(config)
    tensors[f"{PREFIX}layers.0.self_attn.indexer.wk.weight"] /= 64
    tensors[f"{PREFIX}layers.0.self_attn.indexer.k_norm.bias"] -= 1
    folder = checkpoints.write(tmp_path, config, tensors)
    model = open_model(folder, torch.float32, kernel_name, device)
    layer, caches = model.layers[0][0], Caches(model, max_length=32)
    x = torch.randn(24, ODD["hidden_size"]).to(device)

    out = [layer(part, caches.advance({0: len(part)})) for part in x.split([3, 1, 19, 1])]
    assert_close(torch.cat(out), sparse_layer(x, tensors, 5), torch.float32)
