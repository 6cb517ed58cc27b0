"""Audio and image files, as a model's processor takes them."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import soxr
from PIL import Image, ImageOps

from qcore import InputError
from qcore.errors import first_line
from qcore_transformers.text import evenly

#: Little audio is cut into shorter clips, so that some are left to check on, but not into shorter ones than this.
_FEWEST_CLIPS, _SHORTEST_SECONDS = 8, 5


def read_image(file: Path) -> Image.Image:
    try:
        with Image.open(file) as image:
            return ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, Image.DecompressionBombError) as error:
        raise InputError(f'the image "{file}" cannot be read: {first_line(error)}') from error


def read_clips(files: Sequence[Path], rate: int, longest: float, count: int) -> list[np.ndarray[Any, Any]]:
    """At most `count` clips of up to `longest` seconds, in mono and at the model's rate."""
    try:
        recordings = {file: soundfile.info(file) for file in evenly(files, count)}
        total = sum(recording.duration for recording in recordings.values())
        seconds = min(longest, max(total / _FEWEST_CLIPS, _SHORTEST_SECONDS))
        cuts = []
        for file, recording in recordings.items():
            parts = int(np.ceil(recording.duration / seconds))
            cuts += [(file, part * (recording.frames // parts), recording.frames // parts) for part in range(parts)]
        clips = [
            soundfile.read(file, size, start, dtype="float32", always_2d=True)
            for file, start, size in evenly(cuts, count)
        ]
    except soundfile.SoundFileError as error:
        raise InputError(f"a recording cannot be read: {first_line(error)}") from error
    if not clips:
        raise InputError(f'the recording "{files[0]}" is empty')
    return [soxr.resample(clip.mean(1), own_rate, rate) for clip, own_rate in clips]
