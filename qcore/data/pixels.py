"""Decoding and resizing one image, with Pillow."""

from __future__ import annotations

import warnings
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from qcore import limits
from qcore.damage import require
from qcore.errors import InputError

#: Pillow tells formats by content. Naming these keeps its rarer decoders away from a misnamed file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
_HEIC = 'a decoder for HEIC: "pip install pillow-heif"'
_OPTIONAL = {".heic": _HEIC, ".heif": _HEIC, ".avif": "a decoder for AVIF: Pillow 11.3 or later"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
#: The grey that detectors of the YOLO family are trained with.
_PADDING = 114
#: How far past black or white a pixel may be, as resampling and sharpening leave it, and still be clipped.
_OVERSHOOT = 0.25

Size = tuple[int | None, int | None]


def missing_decoders() -> dict[str, str]:
    """Load the optional decoders. Returns, by ending, what would have to be installed for the others."""
    if find_spec("pillow_heif"):
        require("pillow_heif", "heic").register_heif_opener()
    known = Image.registered_extensions()
    return {ending: advice for ending, advice in _OPTIONAL.items() if ending not in known}


def decode(path: Path, channels: int, size: Size, resize: str) -> np.ndarray[Any, Any]:
    """Height × width × channels: uint8, or float32 in 0..255 for a deeper image. A side of None is left free."""
    image = _open(path)
    deep = image.mode.startswith(("I", "F"))
    if deep:  # Pillow's own conversion would clip these at 255
        image = Image.fromarray(_scaled(path, np.asarray(image, np.float32), 1 if image.mode == "F" else 65535))
    else:
        image = (image.convert("RGBA") if image.mode in ("P", "PA") else image).convert(_MODES[channels])
    pixels = np.atleast_3d(np.array(_resized(image, size, resize)))
    if deep:
        pixels = pixels.repeat(channels, 2)
        pixels[:, :, 3:] = 255
    return pixels


def _scaled(path: Path, pixels: np.ndarray[Any, Any], white: int) -> np.ndarray[Any, Any]:
    finite = pixels[np.isfinite(pixels)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    if low < -_OVERSHOOT * white or high > (1 + _OVERSHOOT) * white:
        raise InputError(
            f'the image "{path}" has {"float" if white == 1 else "32-bit or signed"} pixels in {low:g}..{high:g}, '
            f"where 0 is black and {white} white; scale them to that, or read the images in FILE.py:function"
        )
    scaled: np.ndarray[Any, Any] = np.nan_to_num(pixels * np.float32(255 / white)).clip(0, 255)
    return scaled


def _open(path: Path) -> Image.Image:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about large sizes, which have their own limit here, and odd metadata
        try:
            with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                limits.IMAGE_PIXELS.check(image.width * image.height, f'the image "{path}"')
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
                return image
        except Image.DecompressionBombError as error:
            raise InputError(f'the image "{path}" is past the limit of {limits.IMAGE_PIXELS.most:,} pixels') from error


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
