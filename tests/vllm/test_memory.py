import pytest

from tests import checkpoints
from tests.hosts.engine import Engine
from tests.hosts.expected import assert_right, tokens

pytestmark = pytest.mark.vllm


@pytest.mark.exhaustive
def test_a_million_token_context_is_fitted_to_the_cache(tmp_path):
    config = checkpoints.read_config(max_position_embeddings=1 << 20)
    folder = checkpoints.write(tmp_path, config, checkpoints.read_tensors())
    (folder / "generation_config.json").write_text('{\n"eos_token_id": 501\n}')
    checkpoints.resave_as_notepad(folder / "generation_config.json")
    prompts = [tokens(40, 1)]
    with Engine("vllm", folder, extra={"kv_cache_memory_bytes": 1 << 24}) as engine:
        assert "reduced max_model_len from 1048576" in engine.log
        assert engine.call("on_workers", method="untouched_buffers") == [["cache", "token table"]]
        assert_right(folder, prompts, engine.generate(prompts))
