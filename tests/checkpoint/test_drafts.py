"""A DSpark draft that does not fit the model is refused, with the cause."""

import json
import math
from dataclasses import replace

import pytest
import torch

from demo import MODEL
from k3_plugin.checkpoint.draft import draft_shapes
from k3_plugin.errors import K3Error
from k3_plugin.model.draft_config import DraftConfig
from k3_plugin.serving.draft import check_draft
from k3_plugin.serving.plan import HostFacts, StoredModel, make_plan
from tests.dspark import CONFIG, speculators_config, target, write, write_as_speculators


def check(folder, ranks=1):
    model = StoredModel(str(MODEL), json.loads((MODEL / "config.json").read_text()))
    host = HostFacts("a host", "cpu", torch.float32, tensor_ranks=ranks)
    check_draft(make_plan(host, model), str(folder), None)


def test_both_spellings_mean_one_draft(tmp_path):
    plain = DraftConfig.from_dict(CONFIG, target().config)
    assert plain == DraftConfig.from_dict(speculators_config(CONFIG), target().config)
    assert plain.taps == (0, 1, 2)
    check(write_as_speculators(tmp_path, CONFIG), ranks=4)


def test_a_config_that_notepad_saved(tmp_path):
    text = json.dumps(CONFIG, indent=2).replace("\n", "\r\n")
    (write(tmp_path) / "config.json").write_bytes(text.encode("utf-8-sig"))
    check(tmp_path)


def test_the_published_drafts_fit_k3():
    """The sizes are those in public copies of the two configs."""
    k3 = replace(target().config, hidden_size=7168, vocab_size=163840, num_layers=93)
    shared = CONFIG | {"hidden_size": 7168, "vocab_size": 163840, "intermediate_size": 14336}
    shared |= {"num_hidden_layers": 5, "num_key_value_heads": 16, "head_dim": 64}
    shared["markov_rank"] = 256
    radixark = shared | {"num_attention_heads": 64}
    radixark["dflash_config"] = {"mask_token_id": 163824, "target_layer_ids": [7, 23, 51, 67, 83]}
    redhat = speculators_config(shared | {"num_attention_heads": 96})
    redhat |= {"mask_token_id": 163837, "aux_hidden_state_layer_ids": [24, 48, 72, 88, 92]}

    for raw in (radixark, redhat):
        draft = DraftConfig.from_dict(raw, k3)
        for ranks in (1, 2, 4, 8, 16, 32):
            draft.check_ranks(ranks)
    assert draft.taps == (23, 47, 71, 87, 91)
    # With its embedding and head, Red Hat's download is 9,489,838,080 bytes.
    weights = sum(map(math.prod, draft_shapes(draft, k3).values())) + 2 * 163840 * 7168
    assert 2 * weights == pytest.approx(9_489_838_080, rel=1e-4)


def taps(*layers):
    return {"dflash_config": CONFIG["dflash_config"] | {"target_layer_ids": list(layers)}}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"hidden_size": 7168}, "hidden_size is 7168, but the model's is 64"),
        ({"vocab_size": 512}, "vocab_size is 512, but the model's is 2304"),
        ({"draft_vocab_size": 512}, "draft_vocab_size is 512, but only 2304"),
        (taps(0, 1, 3), r"target_layer_ids must list layers from 0 to 2 in order, not \[0, 1, 3\]"),
        (taps(1, 0, 2), "in order"),
        (taps(0, 0, 2), "in order"),
        (taps(), "in order"),
        (taps(0, 1), r"fc.weight .* has shape \[64, 192\], but config.json calls for \[64, 128\]"),
        ({"dflash_config": {"target_layer_ids": [0]}}, "dflash_config.mask_token_id is missing"),
        ({"dflash_config": {"mask_token_id": 2304}}, "mask_token_id is past the model's 2304"),
        ({"kv_lora_rank": 512, "model_type": "k3_dspark"}, "this one has MLA layers"),
        ({"quantization_config": {"quant_method": "fp8"}}, "a quantised draft"),
        ({"markov_head_type": "rnn"}, "markov_head_type is 'rnn'"),
        ({"markov_rank": None}, "markov_rank is missing"),
        ({"num_hidden_layers": 3}, "lacks tensor layers.2.input_layernorm.weight"),
        ({"num_hidden_layers": 1}, "holds tensor layers.1."),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, change, cause):
    with pytest.raises(K3Error, match=cause):
        check(write(tmp_path, CONFIG | change))


def test_the_embedding_is_not_a_layer_that_can_be_read(tmp_path):
    config = speculators_config(CONFIG) | {"aux_hidden_state_layer_ids": [0, 1, 2]}
    with pytest.raises(K3Error, match="aux_hidden_state_layer_ids must list layers from 1 to 3"):
        check(write(tmp_path, config))


def test_a_missing_tensor_a_cut_file_and_the_model_itself(tmp_path):
    with pytest.raises(K3Error, match=r"lacks tensor hidden_norm\.weight"):
        check(write(tmp_path, tensors={"hidden_norm.weight": None}))
    file = write(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(K3Error, match=r"model\.safetensors"):
        check(tmp_path)
    with pytest.raises(K3Error, match=r"The draft's config\.json: model_type is 'kimi_k3'"):
        check(MODEL)


def test_ranks_that_cannot_split_it(tmp_path):
    with pytest.raises(K3Error, match=r"4 heads, 2 key heads .* over 8 tensor-parallel ranks"):
        check(write(tmp_path), ranks=8)
