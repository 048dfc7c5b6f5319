"""From a file to patches: against Moonshot's processor, and at the limits."""

import io
import json
import random
from dataclasses import replace

import pytest
import torch
from PIL import Image

from demo import MODEL as DEMO
from k3_plugin.chat.patches import ImageSettings, normalize
from k3_plugin.chat.pictures import prepare_pictures
from k3_plugin.errors import RequestError
from tests import moonshot
from tests.pictures import encoded, noise
from tests.reference_data import reference_file

RELEASED = ImageSettings()
# So that small files are resized too.
CRAMPED = replace(RELEASED, max_patches=30, max_patches_a_side=8)
KINDS = [
    *(("PNG", mode, {}) for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")),
    *(("PNG", mode, {"transparency": 3}) for mode in ("L", "P")),
    ("PNG", "P", {"transparency": bytes(range(0, 240, 6))}),
    ("PNG", "RGB", {"transparency": (0, 0, 0)}),
    *(("JPEG", mode, {}) for mode in ("L", "RGB", "CMYK")),
    ("JPEG", "RGB", {"progressive": True, "subsampling": 2}),
    *(
        ("WEBP", mode, {"lossless": lossless})
        for mode in ("L", "RGB", "RGBA")
        for lossless in (0, 1)
    ),
    ("GIF", "P", {"transparency": 3}),
]


def prepare(*files, settings=RELEASED, context=10**6):
    return prepare_pictures(files, settings, context)


def their_processor(settings):
    config = json.loads((DEMO / "preprocessor_config.json").read_text())["media_proc_cfg"]
    config["in_patch_limit"] = settings.max_patches
    config["patch_limit_on_one_side"] = settings.max_patches_a_side
    assert ImageSettings.from_dict({"media_proc_cfg": config}) == settings
    return moonshot.module("kimi_k3_vision_processing").KimiK3VisionProcessor(config)


def assert_matches_moonshot(file, settings):
    expected = their_processor(settings).preprocess([{"type": "image", "image": file}], "pt")
    (picture,) = prepare(file, settings=settings)
    assert [[1, *picture.grid]] == expected["grid_thws"].tolist()
    assert torch.equal(normalize(picture.patches), expected["pixel_values"])


def test_the_defaults_are_the_released_settings():
    raw = json.loads(reference_file("kimi-k3/preprocessor_config.json").read_text())
    assert ImageSettings.from_dict(raw) == RELEASED


@pytest.mark.parametrize(("format", "mode", "options"), KINDS)
def test_every_kind_of_file_matches_moonshot(format, mode, options):
    for size in [(1, 1), (1, 29), (28, 28), (75, 45), (300, 2), (131, 97)]:
        image = noise(size, "L").convert(mode) if mode == "I;16" else noise(size, mode)
        for settings in (RELEASED, CRAMPED):
            assert_matches_moonshot(encoded(image, format, **options), settings)


def test_a_side_past_the_released_limit_matches_moonshot():
    assert_matches_moonshot(encoded(noise((7200, 30), "RGBA")), RELEASED)


@pytest.mark.parametrize("settings", [RELEASED, CRAMPED])
def test_any_size_takes_the_tokens_that_moonshot_counts(settings):
    rng, theirs = random.Random(0), their_processor(settings)
    most = 0
    for _ in range(3000):
        size = tuple(int(2 ** rng.uniform(0, 14)) for _ in range(2))
        image = Image.Image()
        image._size = size
        assert settings.tokens(size) == theirs.media_tokens_calculator(
            {"type": "image", "image": image}
        )
        most = max(most, settings.tokens(size))
    assert most <= settings.most_tokens < 2 * most


def test_a_photo_is_turned_upright():
    image, exif = noise((40, 30)), Image.Exif()
    exif[0x0112] = 6  # the camera was held on its side
    turned, upright = prepare(encoded(image, exif=exif), encoded(image.rotate(-90, expand=True)))
    assert turned.size == (30, 40)
    assert turned.digest == upright.digest


def test_the_digest_follows_what_the_model_sees():
    image, palette = noise((30, 30)), noise((30, 30), "P")
    retouched = image.copy()
    retouched.putpixel((29, 29), (1, 2, 3))
    different = [
        image,
        retouched,
        palette,
        Image.open(io.BytesIO(encoded(palette, transparency=3))),
        *(Image.new("RGB", size) for size in [(27, 28), (28, 27), (28, 56), (56, 28)]),
    ]
    assert len({picture.digest for picture in prepare(*different)}) == len(different)
    assert len({p.digest for p in prepare(image, encoded(image), encoded(image, "BMP"))}) == 1


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "Image 2 is broken, or in none of these formats: PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "in none of these formats"),
        *(
            (encoded(noise((99, 99)), format)[:2000], "Image 2 cannot be decoded")
            for format in ("PNG", "JPEG", "WEBP")
        ),
        (Image.new("RGB", (0, 5)), "Image 2 is 0x5"),
    ],
    ids=["empty", "eps", "cut-png", "cut-jpeg", "cut-webp", "no-pixels"],
)
def test_a_broken_file_is_named(file, cause):
    with pytest.raises(RequestError, match=cause):
        prepare(noise((5, 5)), file)


def test_limits_apply_before_anything_is_decoded():
    """Each file is only a header, so decoding it would fail in another way."""
    with pytest.raises(RequestError, match=r"is 9000x9000, but .* 80,000,000 pixels"):
        prepare(encoded(Image.new("1", (9000, 9000)))[:100])
    with pytest.raises(RequestError, match="take 200 tokens, but the context length is 200"):
        prepare(*[encoded(noise((280, 280)))[:100]] * 2, context=200)
