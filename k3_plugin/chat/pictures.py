"""Checks a request's images against the limits, decodes them, and hashes each for the caches."""

import contextlib
import io
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from blake3 import blake3
from PIL import Image, ImageOps
from torch import Tensor

from k3_plugin.chat.patches import ImageSettings, Size, cut_patches
from k3_plugin.errors import RequestError

MAX_IMAGES = 64
MAX_PIXELS = 80_000_000
# Pillow reads dozens more, some by running other programs.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")


class Picture(NamedTuple):
    patches: Tensor  # uint8 [rows · columns, 3, P, P]
    grid: tuple[int, int]
    size: Size  # before resizing, as the prompt states it
    tokens: int
    digest: bytes  # a hash of all that the model sees, so two images never share a cache entry


def prepare_pictures(
    sources: Sequence[Image.Image | bytes],
    settings: ImageSettings,
    context: int,
    max_pixels: int = MAX_PIXELS,
) -> list[Picture]:
    """Decodes the images. Their sizes are checked first, from the files' headers alone."""
    images = []
    for number, source in enumerate(sources, 1):
        with _blame(number):
            image = _open(source)
        if not 0 < image.width * image.height <= max_pixels:
            raise RequestError(
                f"Image {number} is {image.width}x{image.height}, but an image must have "
                f"from 1 to {max_pixels:,} pixels. Resize it."
            )
        images.append(image)
    if (tokens := sum(settings.tokens(image.size) for image in images)) >= context:
        raise RequestError(
            f"The images take {tokens:,} tokens, but the context length is {context:,}. "
            "Send fewer images, or smaller ones."
        )

    pictures = []
    for number in range(1, len(images) + 1):
        with _blame(number):
            pictures.append(_prepare(images.pop(0), settings))  # one decoded image at a time
    return pictures


def _open(source: Image.Image | bytes) -> Image.Image:
    return Image.open(io.BytesIO(source), formats=FORMATS) if isinstance(source, bytes) else source


def _prepare(image: Image.Image, settings: ImageSettings) -> Picture:
    image.load()
    with contextlib.suppress(Exception):  # cameras write broken EXIF beside sound pixels
        image = ImageOps.exif_transpose(image)
    patches, grid = cut_patches(image, settings)
    digest = (
        blake3(repr((image.size, grid)).encode()).update(patches.numpy().data.cast("B")).digest()
    )
    return Picture(patches, grid, image.size, settings.tokens(image.size), digest)


@contextlib.contextmanager
def _blame(number: int) -> Iterator[None]:
    try:
        yield
    except Image.UnidentifiedImageError:
        raise RequestError(
            f"Image {number} is broken, or in none of these formats: {', '.join(FORMATS)}."
        ) from None
    except Exception as error:  # Pillow's decoders raise a dozen kinds
        raise RequestError(f"Image {number} cannot be decoded: {error}") from error
