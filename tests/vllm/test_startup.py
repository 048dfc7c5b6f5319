"""When the plugin steps in, when it stays out, and what it refuses."""

import json
from functools import cache

import pytest
import torch

from demo import DRAFT
from k3_plugin.serving.support import ARCHITECTURES
from tests import checkpoints, k31
from tests.checkpoints import PREFIX, TINY
from tests.hosts.process import run
from tests.vllm import plugins

pytestmark = pytest.mark.vllm


def probe(*arguments, **env):
    command = ["-m", "tests.vllm.startup_probe", *arguments]
    status, log = run("vllm", *command, env=env, imported=arguments[0] in ("refusals", "chunks"))
    assert status == 0, log
    (line,) = (line for line in log.splitlines() if "RESULT " in line)
    return json.loads(line.split("RESULT ", 1)[1]), log


@cache
def without_plugin():
    return probe("registrations", VLLM_PLUGINS="")[0]


def test_off_is_as_if_not_installed():
    assert probe("registrations", K3_PLUGIN="OFF", K3_KERNELS="nonsense")[0] == without_plugin()


def test_another_platform_keeps_its_place_and_the_hosts_models(tmp_path):
    found, _ = probe("registrations", **plugins.install_platform(tmp_path, "accelerator"))
    hooks = without_plugin()["hooks"] | dict.fromkeys(ARCHITECTURES, "k3_vllm.compat")
    assert found == without_plugin() | {"platform": "AcceleratorPlatform", "hooks": hooks}


@pytest.mark.exhaustive
def test_on_replaces_only_our_architectures(tmp_path):
    env = plugins.install_platform(tmp_path, "accelerator")
    found, _ = probe("registrations", K3_PLUGIN="on", **env)
    assert found["models"] == without_plugin()["models"] | dict.fromkeys(
        ARCHITECTURES, "k3_vllm.model"
    )


@pytest.mark.parametrize(
    "version", ["0.35.1.dev7+gabc", pytest.param("0.36.0", marks=pytest.mark.exhaustive)]
)
def test_an_untested_version_gets_one_message_and_no_change(tmp_path, version):
    found, log = probe("registrations", **plugins.install(tmp_path, "vllm", version))
    assert found == without_plugin()
    assert log.count(f"k3-plugin is not tested with vllm {version}") == 1


def test_a_moved_import_leaves_every_model_as_it_was():
    found, log = probe("moved_import")
    assert found == without_plugin() | {"platform": "K3CpuPlatform"}
    assert "k3-plugin could not extend vLLM: ImportError" in log


def test_a_bad_setting_stops_the_server():
    status, log = run(
        "vllm", "-m", "vllm.entrypoints.cli.main", "serve", TINY, env={"K3_PLUGIN": "yes"}
    )
    assert status != 0
    assert "K3_PLUGIN='yes' is not valid. Use one of: auto, on, off." in log


def test_prefill_chunks_grow_where_experts_come_from_disk(tmp_path):
    large = {"model": str(checkpoints.write_larger_than_memory(tmp_path))}
    cases = [large, large | {"max_num_batched_tokens": 2048}, {"model": str(TINY)}]
    assert probe("chunks", json.dumps(cases))[0] == [32768, 2048, 2048]


def test_the_caller_of_llm_gets_the_cause(tmp_path):
    def damaged(name, contents):
        shard = checkpoints.write(tmp_path / name, shards=2) / "model-00002-of-000002.safetensors"
        shard.unlink() if contents is None else shard.write_bytes(contents(shard.read_bytes()))
        return {"model": str(shard.parent)}

    def written(name, config=None, tensors=None):
        folder = checkpoints.write(tmp_path / name, config, tensors or checkpoints.read_tensors())
        return {"model": str(folder)}

    def flags(**arguments):
        return {"model": str(TINY), **arguments}

    gap, awq = checkpoints.read_config(), checkpoints.read_config()
    gap["text_config"]["linear_attn_config"]["kda_layers"].remove(2)
    awq["text_config"]["quantization_config"] = {"quant_method": "awq"}
    norm, tensors = f"{PREFIX}norm.weight", checkpoints.read_tensors()
    connector = {"kv_connector": "K3Connector", "kv_role": "kv_both"}
    dspark = {"method": "dspark", "model": str(DRAFT)}
    cases = {
        "of-000002.safetensors is missing": damaged("missing", None),
        "of-000002.safetensors is cut off": damaged("cut", lambda data: data[:-9]),
        "is a Git LFS pointer": damaged("lfs", lambda _: b"version https://git-lfs.github.com/"),
        f"Tensor {norm} in": written("shape", tensors=tensors | {norm: torch.ones(3)}),
        f"lacks tensor {norm}": written(
            "less", tensors={k: v for k, v in tensors.items() if k != norm}
        ),
        "leave a gap: layer 2": written("gap", gap),
        "in AutoAWQ's own layout": written("awq", awq),
        "in MLX's format": written("mlx", checkpoints.read_config() | checkpoints.MLX),
        "in GGUF, llama.cpp's format": {"model": str(checkpoints.write_gguf(tmp_path / "a.gguf"))},
        "are in GGUF": {"model": "nobody/Kimi-K3-GGUF:Q4_K_M"},
        "dsa_config is missing": written("dense", checkpoints.read_config() | k31.NAMES),
        "index_kpool is an option": written("pool", k31.config(index_kpool=4), k31.tensors()),
        "cannot run in float16": flags(dtype="float16"),
        "--quantization fp8": flags(quantization="fp8"),
        "--load-format dummy": flags(load_format="dummy"),
        "--kv-cache-dtype fp8_e5m2": flags(kv_cache_dtype="fp8_e5m2"),
        "--kv-cache-dtype fp8_ds_mla": flags(kv_cache_dtype="fp8_ds_mla"),
        "--kv-cache-dtype-skip-layers": flags(
            kv_cache_dtype="fp8", kv_cache_dtype_skip_layers=["3"]
        ),
        "--mamba-ssm-cache-dtype float16": flags(mamba_ssm_cache_dtype="float16"),
        "--speculative-config with --pipeline-parallel-size": flags(
            speculative_config={"method": "ngram", "num_speculative_tokens": 2},
            pipeline_parallel_size=2,
        ),
        "--speculative-config with method suffix on a CPU": flags(
            speculative_config={"method": "suffix", "num_speculative_tokens": 2}
        ),
        "The draft's config.json: vocab_size is 2304": flags(speculative_config=dspark),
        "--speculative-config with dspark_draft_topk on a CPU": flags(
            speculative_config=dspark | {"dspark_draft_topk": 8}
        ),
        "kv_role kv_consumer": flags(
            kv_transfer_config=connector
            | {"kv_role": "kv_consumer", "kv_connector_extra_config": {"dir": str(tmp_path)}}
        ),
        "needs K3_CACHE_DIR": flags(kv_transfer_config=connector),
        "--enable-sleep-mode": flags(enable_sleep_mode=True),
        "--enable-cumem-allocator": flags(enable_cumem_allocator=True),
        "--scheduler-cls must extend": flags(
            pipeline_parallel_size=3, scheduler_cls="vllm.v1.core.sched.scheduler.Scheduler"
        ),
        "Use one of [1, 2, 4]": flags(tensor_parallel_size=3),
    }
    messages, _ = probe("refusals", json.dumps(cases))
    for expected, message in messages.items():
        assert message.startswith("K3Error: ")
        assert expected in message


def test_another_model_is_told_why_it_cannot_run_here(tmp_path):
    config = {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    case = {"gpt2": {"model": str(tmp_path), "skip_tokenizer_init": True}}
    messages, _ = probe("refusals", json.dumps(case), VLLM_ENABLE_V1_MULTIPROCESSING="0")
    assert "For GPT2LMHeadModel, use a GPU or vLLM's CPU build" in messages["gpt2"]
