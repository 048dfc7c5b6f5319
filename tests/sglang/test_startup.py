"""When the plugin steps in, when it stays out, and what it refuses. No scheduler starts here."""

import json
from functools import cache

import pytest

from demo import DRAFT
from tests import checkpoints, k31
from tests.checkpoints import PREFIX, TINY
from tests.hosts.process import run
from tests.vllm.plugins import install

pytestmark = pytest.mark.sglang
PROBE = ("sglang", "-m", "tests.sglang.startup_probe")


def probe(*arguments, **env):
    imported = arguments[0] in ("refusals", "chunks", "last_page_hashes")
    status, log = run(*PROBE, *arguments, env=env, imported=imported)
    assert status == 0, log
    (line,) = (line for line in log.splitlines() if line.startswith("RESULT "))
    return json.loads(line.removeprefix("RESULT ")), log


@cache
def without_plugin():
    return probe("registrations", SGLANG_PLUGINS="none")[0]


def install_accelerator(folder):
    entry_points = "[sglang.srt.platforms]\nother = tests.sglang.startup_probe:offer_accelerator"
    return install(folder, "other", entry_points=entry_points)


def other_model(folder):
    folder.mkdir()
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def test_off_is_as_if_not_installed():
    assert probe("registrations", K3_PLUGIN="OFF", K3_KERNELS="nonsense")[0] == without_plugin()


def test_an_untested_version_gets_one_message_and_no_change(tmp_path):
    found, log = probe("registrations", **install(tmp_path, "sglang", "1.1.0"))
    assert found == without_plugin()
    assert log.count("k3-plugin is not tested with sglang 1.1.0") == 1


def test_a_moved_internal_stops_start_up_only_if_the_plugin_was_demanded():
    status, log = run(*PROBE, "renamed_internal")
    assert status == 0
    assert "k3-plugin could not extend SGLang: MovedError" in log
    assert "runtime_context:publish has moved" in log
    assert '"hooks": []' in log
    assert '"forced": "SystemExit: k3-plugin could not extend SGLang' in log


def test_pages_with_images_hash_as_in_sglangs_compiled_extension():
    """The last hash of each chain was recorded from that extension."""
    found, _ = probe("last_page_hashes")
    assert found == [
        "11fc72f1155809881e872169a0c8e47faded5adb64a89dbd2d202ae2ae782271",
        "726b84cdfcc237ccc49ee1f413876531cd21a36f3470d69a5de15ebc639f9e17",
    ]


@pytest.mark.exhaustive
def test_the_hosts_model_never_serves_unnoticed(tmp_path):
    message, _ = probe("loaded_late", TINY, K3_PLUGIN="on", **install_accelerator(tmp_path))
    assert message.startswith("K3Error: k3-plugin should serve")


def test_on_another_platform_we_change_only_our_model_and_only_when_asked(tmp_path):
    cases = [
        {"K3_PLUGIN": "auto", "model_path": str(TINY)},
        {"K3_PLUGIN": "on", "model_path": other_model(tmp_path / "llama")},
        {"K3_PLUGIN": "on", "model_path": str(TINY)},
        {"K3_PLUGIN": "on", "model_path": str(TINY), "page_size": 16},
        {"K3_PLUGIN": "on", "model_path": str(TINY), "chunked_prefill_size": 80},
    ]
    found, log = probe("choices", json.dumps(cases), **install_accelerator(tmp_path))
    left, other, ours, paged, chunked = found
    for untouched in (left, other):
        assert (untouched["backend"], untouched["page_size"]) == ("torch_native", 1)
        assert not untouched["overrides"]
    assert log.count("SGLang's own model and kernels serve") == 1
    assert (ours["backend"], ours["page_size"], ours["sleeps"]) == ("k3_plugin", 64, False)
    assert ours["prefill_graphs"] == "disabled"
    assert paged == chunked == ours | {"page_size": 16}


def test_prefill_chunks_grow_where_experts_come_from_disk(tmp_path):
    large = {"model_path": str(checkpoints.write_larger_than_memory(tmp_path))}
    cases = [large, large | {"chunked_prefill_size": 4096}, {"model_path": str(TINY)}]
    assert probe("chunks", json.dumps(cases))[0] == [[32768, 32768], [4096, 16384], [4096, 16384]]


def test_the_caller_of_engine_gets_the_cause(tmp_path):
    def written(name, config=None, tensors=None):
        folder = checkpoints.write(tmp_path / name, config, tensors or checkpoints.read_tensors())
        return {"model_path": str(folder)}

    def flags(**arguments):
        return {"model_path": str(TINY), **arguments}

    shard = checkpoints.write(tmp_path / "cut", shards=2) / "model-00002-of-000002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    gap, awq = checkpoints.read_config(), checkpoints.read_config()
    gap["text_config"]["linear_attn_config"]["kda_layers"].remove(2)
    awq["text_config"]["quantization_config"] = {"quant_method": "awq"}
    norm, tensors = f"{PREFIX}norm.weight", checkpoints.read_tensors()
    del tensors[norm]
    llama = other_model(tmp_path / "llama")
    dspark = {"speculative_algorithm": "DSPARK", "speculative_draft_model_path": str(DRAFT)}
    cases = {
        "of-000002.safetensors is cut off": {"model_path": str(shard.parent)},
        f"lacks tensor {norm}": written("less", tensors=tensors),
        "leave a gap: layer 2": written("gap", gap),
        "in AutoAWQ's own layout": written("awq", awq),
        "in MLX's format": written("mlx", checkpoints.read_config() | checkpoints.MLX),
        "in GGUF, llama.cpp's format": {
            "model_path": str(checkpoints.write_gguf(tmp_path / "a.gguf"))
        },
        "dsa_config is missing": written("dense", checkpoints.read_config() | k31.NAMES),
        "index_kpool is an option": written("pool", k31.config(index_kpool=4), k31.tensors()),
        "int8 is for k3-plugin's model, but SGLang's own": flags(
            device="cuda", K3_PROJECTIONS="int8"
        ),
        "hidden_act is 'gelu'": flags(
            json_model_override_args='{"text_config": {"hidden_act": "gelu"}}'
        ),
        "Use one of [1, 2, 4]": flags(tp_size=3),
        "Expert-parallel size 3": flags(tp_size=2, ep_size=3),
        "Pipeline-parallel size 99": flags(pp_size=99),
        "K3_PLUGIN='yes' is not valid": flags(K3_PLUGIN="yes"),
        "K3_KERNELS=triton cannot run here": flags(K3_KERNELS="triton", device="cpu"),
        "cannot run in float16": flags(dtype="half"),
        "--quantization fp8": flags(quantization="fp8"),
        "--load-format dummy": flags(load_format="dummy"),
        "--model-impl transformers": flags(model_impl="transformers"),
        "--attention-backend triton": flags(attention_backend="triton"),
        "--kv-cache-dtype fp8_e5m2": flags(kv_cache_dtype="fp8_e5m2"),
        "--quantization-param-path scales.json": flags(
            kv_cache_dtype="fp8_e4m3", quantization_param_path="scales.json"
        ),
        "--mamba-ssm-dtype float16": flags(mamba_ssm_dtype="float16"),
        "SGLANG_MAMBA_CONV_DTYPE=float16": flags(SGLANG_MAMBA_CONV_DTYPE="float16"),
        "--enable-memory-saver": flags(enable_memory_saver=True),
        "--attn-dp-size 2": flags(tp_size=2, attn_dp_size=2),
        "--enable-lora, --speculative-algorithm EAGLE": flags(
            speculative_algorithm="EAGLE", enable_lora=True
        ),
        "--speculative-algorithm with --pp-size": flags(speculative_algorithm="NGRAM", pp_size=2),
        "drafts are chains, not trees": flags(
            speculative_algorithm="NGRAM", speculative_ngram_max_bfs_breadth=4
        ),
        "needs --speculative-draft-model-path": flags(speculative_algorithm="DSPARK"),
        "The draft's config.json: vocab_size is 2304": flags(**dspark),
        "with --speculative-use-block-verification": flags(
            speculative_use_block_verification=True, **dspark
        ),
        "SGLANG_RAGGED_VERIFY_MODE=compact": flags(SGLANG_RAGGED_VERIFY_MODE="compact", **dspark),
        "For LlamaForCausalLM, use a GPU or SGLang's CPU build": {"model_path": llama},
        "k3_plugin is only for": {"model_path": llama, "attention_backend": "k3_plugin"},
    }
    messages, _ = probe("refusals", json.dumps(cases), CUDA_VISIBLE_DEVICES="")
    for expected, message in messages.items():
        assert message.startswith("K3Error: "), message
        assert expected in message
