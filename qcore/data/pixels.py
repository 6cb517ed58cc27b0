"""Decoding images. Pillow is optional, so it is imported on use."""

from __future__ import annotations

import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qcore import limits
from qcore.damage import damaged, require
from qcore.errors import InputError, first_line, listing
from qcore.execute.samples import spread

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger(__name__)

#: Pillow tells formats by content. Naming these keeps its rarer decoders away from a misnamed file.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "AVIF", "HEIF")
_HEIC = 'a decoder for HEIC: "pip install pillow-heif"'
_OPTIONAL = {".heic": _HEIC, ".heif": _HEIC, ".avif": "a decoder for AVIF: Pillow 11.3 or later"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
#: How far past black or white a pixel may be, as resampling and sharpening leave it, and still be clipped.
_OVERSHOOT = 0.25


def read_images(files: Sequence[Path], count: int, notes: list[str], channels: int = 3) -> Iterator[tuple[Path, Image]]:
    """A spread of at most `count` images, upright and with 1, 3 or 4 channels. Others replace unreadable ones.

    A grey image of over 8 bits comes in Pillow's mode "F", scaled to 0..255. What was skipped is added to `notes`.
    """
    files = _decodable(files, notes)
    skipped: list[Path] = []
    found, brightest = 0, 0.0
    for index in dict.fromkeys([*spread(len(files), count), *range(len(files))]):
        try:
            image = _decode(files[index], channels)
        except InputError:
            raise
        except Exception as error:  # the decoders' exceptions share no base class
            log.info("skipped the image %s: %s", files[index], first_line(error))
            skipped.append(files[index])
            continue
        brightest = max(brightest, float(np.asarray(image).max()) if image.mode == "F" else 255)
        yield files[index], image
        if (found := found + 1) == count:
            break
    if not found:
        raise InputError(f'no image can be read: "{skipped[0]}" {damaged(skipped[0], "an image")}')
    if 0 < brightest < 1:
        notes.append("the images are almost black: white is 65535 in an image of 16 or 32 bits")
    if skipped:
        names = listing(f'"{file}"' for file in skipped)
        notes.append(f"skipped {len(skipped)} unreadable image{'s' * (len(skipped) > 1)}: {names}")


def _decodable(files: Sequence[Path], notes: list[str]) -> list[Path]:
    """Load the optional decoders, and leave out the files whose decoder is not installed."""
    if find_spec("PIL") is None:
        raise InputError('reading images needs Pillow; install it with "pip install pillow"')
    from PIL import Image

    if find_spec("pillow_heif"):
        require("pillow_heif", "heic").register_heif_opener()
    missing = {ending: advice for ending, advice in _OPTIONAL.items() if ending not in Image.registered_extensions()}
    needed = Counter(missing[file.suffix.lower()] for file in files if file.suffix.lower() in missing)
    if needed.total() == len(files):
        raise InputError(f'images such as "{files[0]}" need {next(iter(needed))}')
    notes += [f"skipped {count} images, which need {decoder}" for decoder, count in needed.items()]
    return [file for file in files if file.suffix.lower() not in missing]


def _decode(path: Path, channels: int) -> Image:
    from PIL import Image, ImageOps

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about large sizes, which have their own limit here, and odd metadata
        try:
            with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                limits.IMAGE_PIXELS.check(image.width * image.height, f'the image "{path}"')
                image.load()
                ImageOps.exif_transpose(image, in_place=True)
        except Image.DecompressionBombError as error:
            raise InputError(f'the image "{path}" is past the limit of {limits.IMAGE_PIXELS.most:,} pixels') from error
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion would clip these at 255
        return Image.fromarray(_scaled(path, np.asarray(image, np.float32), 1 if image.mode == "F" else 65535))
    return (image.convert("RGBA") if image.mode in ("P", "PA") else image).convert(_MODES[channels])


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
