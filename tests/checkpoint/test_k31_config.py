"""A K3.1 checkpoint runs as it was meant to, or not at all."""

import json

import pytest

from k3_plugin import K3Error
from k3_plugin.cache.format.keys import page_keys
from k3_plugin.model.config import K3Config
from k3_plugin.serving.cache_identity import describe_checkpoint
from k3_plugin.serving.standalone import open_model
from tests import checkpoints, k31
from tests.checkpoints import PREFIX


@pytest.mark.parametrize(
    ("option", "value", "expected"),
    [
        ("index_topk", None, "is missing"),
        ("index_topk", 0, "must be a whole number of at least 1"),
        ("index_num_heads", None, "is missing"),
        ("index_head_dim", "24", "must be a whole number"),
        ("dsa_layers", None, "is missing"),
        ("dsa_layers", [4, 8], r"is \[4, 8\], but must equal full_attn_layers, \[4, 8, 9\]"),
        ("dsa_layers", [3, 7, 8], ".*must equal full_attn_layers"),
        ("dsa_layers", "all", ".*must equal full_attn_layers"),
        ("index_rope_dim", 8, "is 8, but only 0"),
        ("index_k_norm_type", "rmsnorm", "is 'rmsnorm', but only 'layernorm'"),
        ("index_norm_eps", 1e-6, "is 1e-06, but only 1e-05"),
        ("indexer_use_fp8", True, "is True, but only False"),
        ("index_topk_freq", 2, "is 2, but only 1"),
        ("index_skip_topk_offset", 0, "must be a whole number of at least 1"),
        ("index_kpool", 4, "is an option of sparse attention that is not implemented"),
    ],
)
def test_an_option_that_is_not_implemented_is_refused(option, value, expected):
    with pytest.raises(K3Error, match=rf"text_config\.dsa_config\.{option} {expected}"):
        K3Config.from_dict(k31.config(**{option: value}))


def test_the_indexer_needs_a_query_latent():
    with pytest.raises(K3Error, match="q_lora_rank is missing, and the indexer"):
        K3Config.from_dict(k31.as_k31(checkpoints.read_config(q_lora_rank=None)))


@pytest.mark.parametrize(
    ("outer", "text", "sign"),
    [
        ({"model_type": "kimi_k31"}, {}, "kimi_k31"),
        ({"architectures": ["KimiK31ForConditionalGeneration"]}, {}, "KimiK31For"),
        ({"dsa_config": {"index_topk": 40}}, {}, "a top-level dsa_config"),
        ({}, {"index_topk": 40}, r"text_config\.index_topk"),
    ],
)
def test_a_sparse_model_with_no_dsa_config_is_refused(outer, text, sign):
    with pytest.raises(K3Error, match=rf"text_config\.dsa_config is missing, but {sign}"):
        K3Config.from_dict(checkpoints.read_config(**text) | outer)


def test_indexer_tensors_under_k3s_config_are_refused(tmp_path):
    with pytest.raises(K3Error, match=r"holds tensor \S+\.indexer\.\S+ and 14 more"):
        open_model(checkpoints.write(tmp_path, tensors=k31.tensors()))


def test_a_missing_indexer_tensor_is_refused(tmp_path):
    tensors = k31.tensors()
    del tensors[f"{PREFIX}layers.7.self_attn.indexer.k_norm.bias"]
    with pytest.raises(K3Error, match=r"lacks tensor \S+7\.self_attn\.indexer\.k_norm\.bias"):
        open_model(checkpoints.write(tmp_path, k31.config(), tensors))


def test_cache_keys_depend_on_top_k_and_k3s_do_not_know_of_it(tmp_path):
    def described(config):
        model = checkpoints.write(tmp_path / "model", config, checkpoints.read_tensors())
        identity, layout = describe_checkpoint(model, tmp_path, "float32")
        return identity.to_json(layout)

    configs = [checkpoints.read_config(), k31.config(), k31.config(index_topk=41)]
    k3, sparse, other = map(described, configs)
    assert len({page_keys([bytes(32)], one, None)[0] for one in (k3, sparse, other)}) == 3
    assert [json.loads(one)["layout"]["row_width"] for one in (k3, sparse)] == [40, 64]
    assert "index" not in k3
