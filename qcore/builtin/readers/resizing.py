"""Bringing a decoded image to the size that a model takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image, ImageOps

from qcore import limits

#: The grey that detectors of the YOLO family are trained with.
_PADDING = 114

Size = tuple[int | None, int | None]


def resized_pixels(image: Image.Image, channels: int, size: Size, resize: str) -> np.ndarray[Any, Any]:
    """Height × width × channels: uint8, or float32 in 0..255 for a deeper image. A side of None is left free."""
    pixels = np.atleast_3d(np.array(_resized(image, size, resize)))
    if image.mode == "F":
        pixels = pixels.repeat(channels, 2)
        pixels[:, :, 3:] = 255
    return pixels


def _resized(image: Image.Image, size: Size, resize: str) -> Image.Image:
    height, width = size
    height = height or (max(1, round(image.height * width / image.width)) if width else image.height)
    width = width or max(1, round(image.width * height / image.height))
    limits.IMAGE_PIXELS.check(width * height, "a resized image")
    if image.size == (width, height):
        return image
    method = Image.Resampling.BILINEAR
    if resize == "stretch" or None in size:
        return image.resize((width, height), method)
    if resize == "crop":
        return ImageOps.fit(image, (width, height), method)
    scale = min(width / image.width, height / image.height)
    inner = image.resize((max(1, round(image.width * scale)), max(1, round(image.height * scale))), method)
    colour = (_PADDING, _PADDING, _PADDING, 255)[: len(image.getbands())]
    canvas = Image.new(image.mode, (width, height), colour if len(colour) > 1 else _PADDING)
    canvas.paste(inner, ((width - inner.width) // 2, (height - inner.height) // 2))
    return canvas
