"""Pictures of one colour: plain, or a shape on a light background."""

from random import Random
from typing import NamedTuple

from PIL import Image, ImageDraw

from demo.text.facts import COLOURS

# Each colour ranges between two shades, which include those of the same name in CSS.
_SHADES = {
    "red": ((255, 0, 0), (190, 35, 35)),
    "orange": ((255, 165, 0), (240, 120, 20)),
    "yellow": ((255, 255, 0), (240, 220, 50)),
    "green": ((0, 255, 0), (10, 120, 20)),
    "blue": ((0, 0, 255), (40, 100, 210)),
    "purple": ((128, 0, 128), (150, 50, 210)),
}
_SMALLEST_WITH_SHAPE = 16


class Picture(NamedTuple):
    image: Image.Image
    colour: str


def draw_picture(rng: Random, size: tuple[int, int] | None = None) -> Picture:
    if size is None:
        longest = rng.choice([3, 16, 48, 64, 112, 240])
        size = rng.randint(1 + longest // 4, longest), rng.randint(1 + longest // 4, longest)
    colour, blend = rng.choice(COLOURS), rng.random()
    ink = tuple(
        min(255, max(0, round(a + blend * (b - a)) + rng.randint(-12, 12)))
        for a, b in zip(*_SHADES[colour], strict=True)
    )
    if min(size) < _SMALLEST_WITH_SHAPE or rng.random() < 0.35:
        return Picture(Image.new("RGB", size, ink), colour)

    grey = rng.choice([255, rng.randint(225, 255)])
    image = Image.new("RGB", size, tuple(grey - rng.randint(0, 4) for _ in range(3)))
    width, height = (side * rng.uniform(0.35, 0.9) for side in size)
    left, top = rng.uniform(0, size[0] - width), rng.uniform(0, size[1] - height)
    right, bottom = left + width, top + height
    draw = ImageDraw.Draw(image)
    match rng.randrange(3):
        case 0:
            draw.ellipse((left, top, right, bottom), ink)
        case 1:
            draw.rectangle((left, top, right, bottom), ink)
        case _:
            draw.polygon([(left, bottom), (right, bottom), (left + width / 2, top)], ink)
    return Picture(image, colour)
