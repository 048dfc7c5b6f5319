"""Images through each host: across chunks, several to a prompt, and through every cache."""

import pytest
from safetensors.torch import load_file

from tests.cache.servers import wait_for
from tests.checkpoints import TINY
from tests.hosts.engine import Engine
from tests.hosts.expected import TOLERANCE, assert_greedy, tokens
from tests.pictures import encoded, noise
from tests.vision.reference import Seer

PAD = 505
SIZE = (280, 252)  # 90 tokens, so more than a chunk


@pytest.fixture(scope="module")
def engine(host, tmp_path_factory):
    env = {"K3_CACHE_DIR": str(tmp_path_factory.mktemp("cache"))}
    with Engine(host, TINY, env, chunk=64) as engine:
        engine.assert_served_by_plugin()
        yield engine


@pytest.fixture(scope="module")
def ask(engine):
    seer = Seer(TINY)

    def ask(prompt, files):
        """Checks the answer, and returns the tokens that were cached."""
        answer = engine.generate_with_images(prompt, files, 4)
        assert_greedy(
            answer, lambda: seer.logits(prompt, files, answer.tokens[:-1]).log_softmax(-1)
        )
        return answer.cached

    return ask


@pytest.fixture
def save(tmp_path):
    def save(image, **options):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.png"
        path.write_bytes(encoded(image, **options))
        return path

    return save


def test_the_golden_image(engine):
    golden = load_file(TINY / "golden.safetensors")
    prompt = golden["image_input_ids"].tolist()
    answer = engine.generate_with_images(prompt, [TINY / "image.png"], 1)
    best = golden["image_logits"][-1].log_softmax(-1).max(-1)
    assert answer.tokens == [best.indices.item()]
    assert answer.logprobs == pytest.approx([best.values.item()], abs=TOLERANCE)


def test_several_images_across_chunks(ask, save):
    files = [save(noise(SIZE, "RGBA")), save(noise((1, 1), "L")), save(noise((90, 200), "P"))]
    prompt = [*tokens(40, 1), PAD, PAD, *tokens(3, 2), PAD, *tokens(9, 3), PAD]
    ask(prompt, [*files, files[0]])


def test_the_same_image_hits_and_another_never_does(engine, ask, save):
    image = noise(SIZE, "P", seed=1)
    first, *others = save(image), save(image, transparency=3), save(noise(SIZE, seed=2))
    prompt = [*tokens(70, 4), PAD, *tokens(40, 5)]
    assert ask(prompt, [first]) == 0
    assert ask(prompt, [first]) == 192
    for other in others:
        assert ask(prompt, [other]) <= 70

    def restored(file):
        engine.forget()
        return ask(prompt, [file])

    wait_for(lambda: restored(first) == 192, "a restore from disk", 60)
    assert restored(save(noise(SIZE, seed=4))) <= 70
