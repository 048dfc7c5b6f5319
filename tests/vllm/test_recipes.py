"""vLLM's published commands for K3 take the tiered cache unchanged.

Each goes through vLLM's own parser and configuration, on a platform where its own model serves.
"""

import json

import pytest

from tests import checkpoints, k31
from tests.vllm import own_k3, plugins
from tests.vllm.test_startup import probe

pytestmark = pytest.mark.vllm
TP8 = "--tensor-parallel-size 8"
RUST = {"VLLM_USE_RUST_FRONTEND": "1"}
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
TRANSPOSED = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS"}


def flag(name, value):
    return f"--{name} {json.dumps(value, separators=(',', ':'))}"


def nixl(role):
    options = {"kv_connector_extra_config": {"backends": ["UCX"]}, "engine_id": "theirs"}
    return flag("kv-transfer-config", {"kv_connector": "NixlConnector", "kv_role": role} | options)


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")

    def model(name, change=lambda config: config):
        heads = {"num_attention_heads": 96, "num_key_value_heads": 96}
        config = checkpoints.read_config(checkpoints.WIDE, num_experts=32, **heads)
        config["text_config"]["linear_attn_config"]["num_heads"] = 96
        del config["text_config"]["quantization_config"]
        (folder / name).mkdir()
        (folder / name / "config.json").write_text(json.dumps(change(config)))
        return f"--model {folder / name} --skip-tokenizer-init --language-model-only"

    def draft(name, **changes):
        speculation = own_k3.write_draft(folder / name, num_attention_heads=8, **changes)
        return flag("speculative-config", speculation | {"num_speculative_tokens": 8})

    k3, sparse, dspark = model("k3"), model("k31", k31.as_k31), draft("dspark")
    window = draft("window", sliding_window=128, dflash_config={"use_swa": True})
    fp8 = "--kv-cache-dtype fp8 --load-format fastsafetensors --enable-prefix-caching"
    recipes = {
        "Blackwell": (f"{k3} {TP8} {fp8}", RUST),
        "Hopper": (f"{k3} {TP8} --attention-backend FLASHMLA", RUST | EXPANDABLE),
        "MI355X": (f"{k3} {TP8}", {}),
        "two stages": (f"{k3} {TP8} --pipeline-parallel-size 2", {}),
        "four machines": (f"{k3} --tensor-parallel-size 32 --nnodes 4", RUST | EXPANDABLE),
        "bf16 state": (f"{k3} {TP8} --mamba-ssm-cache-dtype bfloat16", {}),
        "DSpark": (f"{k3} {TP8} {fp8} {dspark}", {}),
        "DSpark with ReplaySSM": (f"{k3} {TP8} {dspark} --use-replayssm", {}),
        "context parallelism": (f"{k3} {TP8} {fp8} --decode-context-parallel-size 8", {}),
        "K3.1": (f"{sparse} {TP8} --kv-cache-dtype nvfp4_ds_mla", {}),
        "a draft with a window": (f"{k3} {TP8} {window}", {}),
        "prefill": (f"{k3} {TP8} {nixl('kv_producer')}", TRANSPOSED),
        "decode": (f"{k3} --data-parallel-size 8 {nixl('kv_consumer')}", TRANSPOSED),
        "RDMA on Hopper": (f"{k3} {TP8} {nixl('kv_producer')}", EXPANDABLE),
        "no prefix cache": (f"{k3} {TP8} --no-enable-prefix-caching", {}),
    }
    env = plugins.install_platform(folder, "accelerator") | {"K3_CACHE_DIR": str(folder / "cache")}
    return probe("configurations", json.dumps(recipes), **env)


def test_each_recipe_gets_the_connector_and_hits_at_every_page(configured):
    found = dict(configured[0])
    special = ("a draft with a window", "prefill", "decode", "RDMA on Hopper", "no prefix cache")
    plain = {name: result for name, result in found.items() if name not in special}
    assert len(plain) == 10
    expected = {"connectors": [["K3Connector", "kv_both", {}]], "hit_unit": 64, "hybrid": True}
    for name, result in plain.items():
        assert isinstance(result, dict), f"{name}: {result}"
        assert expected.items() <= result.items(), name


@pytest.mark.parametrize(("name", "role"), [("prefill", "kv_producer"), ("decode", "kv_consumer")])
def test_a_transfer_connector_keeps_its_settings_and_goes_first(configured, name, role):
    found = configured[0][name]
    theirs = ["NixlConnector", role, {"backends": ["UCX"]}]
    assert found["connectors"] == [theirs, ["K3Connector", "kv_both", {}]]
    assert (found["engine_id"], found["role"], found["hybrid"]) == ("theirs", role, True)


def test_a_draft_with_a_window_says_what_it_costs(configured):
    found, log = configured
    assert found["a draft with a window"]["hit_unit"] is None
    assert "resumes prompts only at a block's end" in log


def test_a_refusal_names_the_change_that_works(configured):
    assert "or enable the cumem allocator" in configured[0]["RDMA on Hopper"]
    assert "--no-enable-prefix-caching. Drop that" in configured[0]["no prefix cache"]


def test_rays_workers_get_the_variables(configured):
    assert configured[0]["MI355X"]["sent_to_ray"] == ["K3_CACHE_DIR"]
