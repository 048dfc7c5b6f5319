"""The committed folder is small, is in the released format, and is what the script writes."""

import json
import re

import pytest
import torch

from demo import MODEL
from demo.training.samples import KEY_WORDS
from demo.training.settings import FILES
from k3_plugin.chat.vocabulary import RANKS_FILE, Vocabulary, read_ranks
from k3_plugin.checkpoint.folder import INDEX, read_json
from k3_plugin.checkpoint.index import open_shards
from k3_plugin.serving.standalone import open_model
from tests.reference_data import reference_file


def test_it_is_under_8_mb():
    assert sum(path.stat().st_size for path in MODEL.iterdir()) < 8_000_000


def test_it_loads_with_every_part_of_k3():
    config = open_model(MODEL, kernels="reference").config
    assert 0 < len(config.kda_layers) < config.num_layers
    assert config.kda.full_rank_gate
    assert config.kda.decay_lower_bound == -5
    assert config.mla.gated
    assert config.mla.query_rank
    assert config.banked_before(config.num_layers) >= 2
    assert (config.activation.gate_cap, config.activation.up_cap) == (4, 25)
    assert config.moe_at(0) is None
    assert list(map(str, config.expert_formats(1))) == ["MXFP4"] * 3
    assert config.moe.latent_norm
    assert config.moe.shared_experts


@pytest.mark.parametrize("file", FILES)
def test_its_settings_are_the_scripts(file):
    assert read_json(MODEL / file) == FILES[file]


def test_the_index_adds_up():
    shards = open_shards(MODEL)
    assert len(set(shards.values())) > 1
    size = sum(shard.tensor(name).nbytes for name, shard in shards.items())
    assert read_json(MODEL / INDEX)["metadata"]["total_size"] == size


def test_names_and_dtypes_are_the_released_ones():
    def pattern(name):
        return re.sub(r"(layers|experts|blocks)\.(\d+|\{\w+\})", r"\1.N", name)

    released = json.loads(reference_file("kimi-k3/tensors.json").read_text())["tensors"]
    ours = {
        (pattern(name), shard.entries[name].dtype) for name, shard in open_shards(MODEL).items()
    }
    assert ours == {(pattern(name), entry["dtype"]) for name, entry in released.items()}


def test_markers_lie_at_the_released_offsets():
    def offsets(folder):
        base = len(read_ranks(folder / RANKS_FILE))
        added = read_json(folder / "tokenizer_config.json")["added_tokens_decoder"]
        return {int(id_) - base: token for id_, token in added.items()}

    assert offsets(MODEL) == offsets(reference_file("kimi-k3/config.json").parent)


def test_each_key_word_is_one_token_and_any_text_survives():
    vocabulary = Vocabulary.load(MODEL)
    assert all(len(vocabulary.encode(word)) == 1 for word in KEY_WORDS)
    assert all(len(vocabulary.encode(f" {word}")) == 1 for word in KEY_WORDS if word.isalpha())
    text = "Zoë's 猫 🐈\n\t<|sep|>"
    assert vocabulary.decode(vocabulary.encode(text)) == text


def test_every_weight_is_finite():
    for name, shard in open_shards(MODEL).items():
        assert torch.isfinite(shard.tensor(name)).all(), name
