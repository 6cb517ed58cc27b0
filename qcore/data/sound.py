"""Decoding recordings, with soundfile."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from qcore.damage import reading, require
from qcore.errors import InputError

Waveform = np.ndarray[Any, Any]

#: Lossy codecs and float recorders pass full scale by a few dB. This is 12 dB, and far below the scale of any integer.
_HIGHEST_PEAK = 4.0


def audio_length(path: Path) -> tuple[int, int]:
    """The frames of a recording and its rate, without decoding it."""
    soundfile = require("soundfile", "audio")
    with reading(path, "a recording"), path.open("rb") as stream:
        header = soundfile.info(stream)
    return header.frames, header.samplerate


def read_audio(
    path: Path, channels: int = 1, rate: int | None = None, start: int = 0, frames: int = -1
) -> tuple[Waveform, int]:
    """A recording in -1..1 as time × channels, and its rate. `start` and `frames` choose a part, before resampling."""
    soundfile = require("soundfile", "audio")
    with reading(path, "a recording"), path.open("rb") as stream:
        waveform, own_rate = soundfile.read(stream, frames, start, dtype="float32", always_2d=True)
    if not len(waveform):
        raise InputError(f'"{path}" holds no sound; remove it')
    if (peak := np.abs(waveform).max()) > _HIGHEST_PEAK:
        raise InputError(
            f'the recording "{path}" has float values up to {peak:.6g}, where full scale is 1; '
            "divide them by their own full scale, which is 32768 if they were 16-bit integers, and save it again"
        )
    if waveform.shape[1] != channels:
        waveform = waveform.mean(1, keepdims=True).repeat(channels, 1)
    if rate not in (None, own_rate):
        waveform = require("soxr", "audio").resample(waveform, own_rate, rate)
    return waveform, rate or own_rate
