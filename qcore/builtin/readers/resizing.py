"""Bringing a decoded image to the size that a model takes."""

from __future__ import annotations

from typing import Any

import numpy as np
from PIL import Image, ImageOps

from qcore import limits
from qcore.builtin.readers.frames import Size, frame_of

#: The grey that detectors of the YOLO family are trained with.
_PADDING = 114


def resized_pixels(image: Image.Image, channels: int, size: Size, resize: str) -> np.ndarray[Any, Any]:
    """Height × width × channels: uint8, or float32 in 0..255 for a deeper image. A side of None is left free."""
    pixels = np.atleast_3d(np.array(_resized(image, size, resize)))
    if image.mode == "F":
        pixels = pixels.repeat(channels, 2)
        pixels[:, :, 3:] = 255
    return pixels


def _resized(image: Image.Image, size: Size, resize: str) -> Image.Image:
    frame = frame_of(image.size, size, resize)
    width, height = frame.canvas
    limits.IMAGE_PIXELS.check(width * height, "a resized image")
    if image.size == (width, height):
        return image
    method = Image.Resampling.BILINEAR
    if resize == "stretch" or None in size:
        return image.resize((width, height), method)
    if resize == "crop":
        return ImageOps.fit(image, (width, height), method)
    inner = image.resize((int(frame.width), int(frame.height)), method)
    colour = (_PADDING, _PADDING, _PADDING, 255)[: len(image.getbands())]
    canvas = Image.new(image.mode, (width, height), colour if len(colour) > 1 else _PADDING)
    canvas.paste(inner, (int(frame.left), int(frame.top)))
    return canvas
