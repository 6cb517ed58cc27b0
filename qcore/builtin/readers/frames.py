"""Where a photo lies in a model's input, once it is resized."""

from __future__ import annotations

from typing import NamedTuple

#: An input's height and width. A side of None is left free.
Size = tuple[int | None, int | None]


class Frame(NamedTuple):
    """The whole photo, in the input's pixels. A cropped one reaches past the input."""

    left: float
    top: float
    width: float
    height: float
    #: The input's width and height.
    canvas: tuple[int, int]


def frame_of(photo: tuple[int, int], size: Size, resize: str) -> Frame:
    """`photo` is its width and height."""
    (photo_width, photo_height), (height, width) = photo, size
    height = height or (max(1, round(photo_height * width / photo_width)) if width else photo_height)
    width = width or max(1, round(photo_width * height / photo_height))
    if resize == "stretch" or None in size:
        return Frame(0, 0, width, height, (width, height))
    if resize == "crop":
        scale = max(width / photo_width, height / photo_height)
        across, down = photo_width * scale, photo_height * scale
        return Frame((width - across) / 2, (height - down) / 2, across, down, (width, height))
    scale = min(width / photo_width, height / photo_height)
    across, down = max(1, round(photo_width * scale)), max(1, round(photo_height * scale))
    return Frame((width - across) // 2, (height - down) // 2, across, down, (width, height))
