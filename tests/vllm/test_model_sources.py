"""The tiered cache's keys, for weights that vLLM did not take from a folder or the Hub."""

import sys
from types import SimpleNamespace

import pytest
from obstore.store import S3Store

from k3_plugin import K3Error
from k3_plugin.checkpoint.objects import fingerprint_objects
from tests.cache.conftest import no_ambient_aws  # noqa: F401 (a fixture)
from tests.cache.servers import S3
from tests.checkpoints import TINY, read_config

pytestmark = pytest.mark.vllm


def loaded(name, model_weights=""):
    pytest.importorskip("vllm")
    from k3_vllm.plan import loaded_model

    config = SimpleNamespace(to_dict=read_config)
    model = SimpleNamespace(
        model=name, model_weights=model_weights, hf_config=config, revision="v2", hf_token=None
    )
    return loaded_model(model, SimpleNamespace(load_config=SimpleNamespace(download_dir=None)))


def test_a_streamed_model_is_keyed_by_its_objects(tmp_path):
    """vLLM copies the small files to a folder, and leaves the address in `model_weights`."""
    assert loaded(str(tmp_path), "s3://models/k3").weights_url == "s3://models/k3"
    with pytest.raises(K3Error, match=r"cannot fingerprint weights at gs://\. Serve the model"):
        fingerprint_objects("gs://models/k3")


@pytest.mark.exhaustive
def test_a_changed_object_changes_the_fingerprint_and_a_copy_does_not(tmp_path, monkeypatch):
    with S3(tmp_path) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        bucket = S3Store("cache", client_options={"allow_http": True})
        for folder, weights in {"k3": b"same", "copy": b"same", "k3-tuned": b"sane"}.items():
            bucket.put(f"{folder}/model.safetensors", weights)
            bucket.put(f"{folder}/README.md", folder.encode())
        first, copy, tuned = (
            fingerprint_objects(f"s3://cache/{name}") for name in ("k3", "copy/", "k3-tuned")
        )
        assert first == copy != tuned
        with pytest.raises(K3Error, match=r"holds no \.safetensors file"):
            fingerprint_objects("s3://cache/nothing")


def test_a_modelscope_name_is_found_where_vllm_put_it(monkeypatch):
    """A stand-in takes the place of ModelScope's client, which would need the network."""
    asked = []
    client = SimpleNamespace(snapshot_download=lambda **options: asked.append(options) or str(TINY))
    pytest.importorskip("vllm.model_executor.model_loader.weight_utils")
    monkeypatch.setitem(sys.modules, "modelscope.hub.snapshot_download", client)
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "true")
    assert loaded("example/k3").name == str(TINY)
    assert [(each["model_id"], each["revision"]) for each in asked] == [("example/k3", "v2")]
