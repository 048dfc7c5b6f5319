"""The commands of SGLang's cookbook, with and without K3_CACHE_DIR, through its configuration."""

import json

import pytest

from tests import checkpoints, k31
from tests.hosts.process import run

pytestmark = pytest.mark.sglang

DSPARK = (
    "--speculative-algorithm DSPARK --speculative-draft-model-path {draft} "
    "--speculative-dspark-block-size 7 --enable-linear-replayssm-spec"
)
THROUGHPUT = "--kv-cache-dtype fp8_e4m3 --mamba-ssm-dtype bfloat16"
DECODE = "--tp-size 8 --disaggregation-mode decode"
DECODE_WITH_RADIX = f"{DECODE} --disaggregation-decode-enable-radix-cache"
CLUSTER = "--dist-init-addr 127.0.0.1:20000 --nnodes"

# A GPU, and a command. `K3` stands for `--model-path` and a Kimi K3, and `K31` for a K3.1.
ACCEPTED = {
    "default": ("blackwell", f"K3 --tp-size 8 {DSPARK}"),
    "default on four machines": ("hopper", f"K3 --tp-size 32 {CLUSTER} 4 {DSPARK}"),
    "throughput": ("blackwell", f"K3 --tp-size 8 {THROUGHPUT}"),
    "two stages": ("blackwell", f"K3 --tp-size 8 --pp-size 2 {CLUSTER} 2"),
    "replicas": ("hopper", "K3 --tp-size 4 --dp-size 2"),
    "data-parallel attention": ("blackwell", f"K3 --tp-size 16 --attn-dp-size 2 {CLUSTER} 2"),
    "prefill": ("blackwell", "K3 --tp-size 8 --disaggregation-mode prefill"),
    "decode with a prefix cache": ("blackwell", f"K3 {DECODE_WITH_RADIX} {DSPARK}"),
    "K3.1": ("blackwell", "K31 --tp-size 8"),
    "K3.1 with a draft": ("hopper", f"K31 --tp-size 8 {DSPARK}"),
    "K3.1 decode": ("blackwell", f"SGLANG_DECODE_STATE_FREE_RADIX=0 K31 {DECODE_WITH_RADIX}"),
    "ModelScope": ("blackwell", "SGLANG_USE_MODELSCOPE=1 --model-path moonshotai/Kimi-K3"),
    "S3": ("blackwell", "--model-path s3://models/k3"),
}
# Each warning or refusal ends with a change that makes one of the commands above.
OFF = {
    "add --disaggregation-decode-enable-radix-cache.": ("blackwell", f"K3 {DECODE}"),
    "set SGLANG_DECODE_STATE_FREE_RADIX=0.": ("blackwell", f"K31 {DECODE_WITH_RADIX}"),
    "Serve them from a folder or S3.": ("blackwell", "--model-path gs://models/k3"),
}
REFUSED = {
    "Drop --dcp-size 8 to use": ("blackwell", f"K3 --tp-size 8 {THROUGHPUT} --dcp-size 8"),
    "--speculative-algorithm EAGLE3. Drop": ("blackwell", "K3 --speculative-algorithm eagle3"),
    "--kv-cache-dtype nvfp4. Drop": ("blackwell", "K3 --kv-cache-dtype nvfp4"),
    "--quantization-param-path. Drop": ("blackwell", "K3 --quantization-param-path scales.json"),
    "policy prefill_complete. Drop": (
        "blackwell",
        f"K3 {DECODE_WITH_RADIX} --disaggregation-decode-allocation-policy prefill_complete",
    ),
    "backend cannot run. SGLang gives a decode server": (
        "blackwell",
        f"K3 {DECODE} --hicache-storage-backend dynamic "
        """--hicache-storage-backend-extra-config '{{"backend_name": "k3"}}'""",
    ),
}
THE_CACHES_OWN = {
    "enable_hierarchical_cache": True,
    "hicache_storage_backend": "dynamic",
    "hicache_storage_prefetch_policy": "wait_complete",
    "page_size": 64,
    "mamba_track_interval": 64,
    "mamba_max_states_per_path": 2,
}
DRAFT = {
    "architectures": ["DSparkDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "block_size": 7,
    "dflash_config": {"target_layer_ids": [0, 1], "mask_token_id": 3},
}

# They stand in for two download clients, and find every model in a local folder.
CLIENTS = {
    "modelscope/hub/snapshot_download": "snapshot_download = None",
    "modelscope/utils/file_utils": "get_model_cache_root = lambda: {cache!r}",
    "runai_model_streamer": """
import contextlib, shutil
class ObjectStorageModel(contextlib.nullcontext):
    def __init__(self, model_path, dst):
        self.dst = dst
    def pull_files(self, *patterns):
        shutil.copytree({cache!r} + "/moonshotai/Kimi-K3", self.dst, dirs_exist_ok=True)
""",
}


def write_models(folder):
    """Only their configs, with K3's count of heads."""

    def write(name, config):
        (folder / name).mkdir(parents=True)
        (folder / name / "config.json").write_text(json.dumps(config))
        return folder / name

    config = checkpoints.read_config(
        checkpoints.WIDE, num_attention_heads=96, num_key_value_heads=96
    )
    config["text_config"]["linear_attn_config"]["num_heads"] = 96
    for module, text in CLIENTS.items():
        (file := folder / f"{module}.py").parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text.format(cache=str(folder)))
    k3 = write("moonshotai/Kimi-K3", config)
    sparse = k31.as_k31(config, index_head_dim=128, index_num_heads=32, index_topk=2048)
    return k3, write("k31", sparse), write("draft", DRAFT)


@pytest.fixture(scope="module")
def resolved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recipes")
    k3, sparse, draft = write_models(folder)
    cases = {}
    for name, (gpu, short) in (ACCEPTED | OFF | REFUSED).items():
        command = short.replace("K31 ", f"--model-path {sparse} ").replace(
            "K3 ", f"--model-path {k3} "
        )
        command = f"SGLANG_CACHE_DIR={folder} {command.format(draft=draft)}"
        cases[name] = gpu, f"K3_CACHE_DIR={folder / 'cache'} {command}"
        if name not in REFUSED:
            cases[f"plain {name}"] = gpu, command
    probe = ("-m", "tests.sglang.recipe_probe", folder, json.dumps(cases))
    status, log = run("sglang", *probe, imported=True)
    assert status == 0, log
    (line,) = (line for line in log.splitlines() if line.startswith("RESULT "))
    return json.loads(line.removeprefix("RESULT "))


def changed(resolved, name):
    plain, cached = resolved[f"plain {name}"], resolved[name]
    assert (plain.get("refusal"), cached.get("refusal")) == (None, None)
    return {flag for flag, value in cached["args"].items() if value != plain["args"][flag]}


@pytest.mark.parametrize("name", ACCEPTED)
def test_the_variable_turns_the_cache_on_and_changes_nothing_else(resolved, name):
    assert changed(resolved, name) <= {*THE_CACHES_OWN, "hicache_storage_backend_extra_config"}
    assert THE_CACHES_OWN.items() <= resolved[name]["args"].items()
    assert resolved[name]["warnings"] == []


def test_a_model_from_modelscope_keeps_its_name(resolved):
    assert resolved["ModelScope"]["args"]["served_model_name"] == "moonshotai/Kimi-K3"


def test_a_model_in_s3_is_keyed_by_its_objects(resolved):
    assert resolved["S3"]["weights_url"] == "s3://models/k3"
    assert resolved["default"]["weights_url"] is None


@pytest.mark.parametrize("remedy", OFF)
def test_a_server_that_cannot_store_starts_and_says_so(resolved, remedy):
    assert changed(resolved, remedy) == set()
    (warning,) = resolved[remedy]["warnings"]
    assert warning.startswith("The tiered cache is OFF")
    assert warning.endswith(remedy)
    assert resolved[f"plain {remedy}"]["warnings"] == []


@pytest.mark.parametrize("message", REFUSED)
def test_a_refusal_names_the_flag_to_drop(resolved, message):
    assert resolved[message]["refusal"].startswith("K3Error: ")
    assert message in resolved[message]["refusal"]


def test_it_is_sglang_that_forbids_context_parallelism(resolved):
    assert resolved["dcp"] == "HiCache L3 with DCP requires file or Mooncake storage."
