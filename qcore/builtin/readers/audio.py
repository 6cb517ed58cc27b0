"""Samples from recordings, for a model that takes a waveform."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from qcore.data.arrays import Array, in_memory
from qcore.data.chunks import Origin
from qcore.data.intake import Intake
from qcore.data.naming import Key
from qcore.data.shapes import lacks_batch
from qcore.data.sound import Waveform, read_audio
from qcore.errors import InputError
from qcore.execute.reading import ReadRequest
from qcore.execute.samples import Samples, spread
from qcore.folders import AUDIO
from qcore.graph.operation import ValueType


@dataclass(frozen=True)
class AudioReader:
    """A .wav, .flac, .ogg or .mp3 file, or a folder of them, as waveforms in -1..1.

    It needs the extra `audio`. Recordings are mixed to the model's channels, and cut to its length or to `seconds`.
    A float recording with a peak above 4 is on another scale, such as ±32768, and is refused.
    """

    #: The model's sample rate in Hz, to which recordings are resampled. Without it, all must have one rate.
    rate: int | None = None
    #: Cut recordings into clips of this length, where the model leaves it open.
    seconds: float | None = None

    def __post_init__(self) -> None:
        if any(value is not None and not 0 < value < float("inf") for value in (self.rate, self.seconds)):
            raise InputError("the rate and the seconds must be above 0")

    def read(self, source: str | os.PathLike[str], request: ReadRequest) -> Samples:
        intake = Intake(request)
        name, kind = intake.only_input("recordings")
        axes, channels, length = _layout(name, kind)
        if length and self.seconds:
            raise InputError(f'input "{name}" takes {kind}, so the length of clips cannot be chosen')
        files = intake.files(source, AUDIO)
        first_rate = None
        for index in spread(len(files), request.limit or len(files)):
            waveform, rate = read_audio(files[index], channels, self.rate)
            if kind.dtype == torch.int16:
                waveform = (waveform * 32768).round().clip(-32768, 32767).astype(np.int16)
            if rate != (first_rate := first_rate or rate):
                raise InputError(
                    f'"{files[index]}" has {rate} Hz and those before it {first_rate}; '
                    "give the model's rate, as in --reader audio:rate=16000"
                )
            clip_length = length or (max(1, round(self.seconds * rate)) if self.seconds else len(waveform))
            for number, clip in enumerate(_clips(waveform, clip_length, pad=bool(length))):
                sample = {"T": clip[:, 0], "CT": clip.T, "TC": clip}[axes.removeprefix("N")]
                leaves: dict[Key, Array] = {(name,): in_memory(sample[None] if "N" in axes else sample)}
                origin = Origin(str(files[index]), number)
                intake.add(leaves, origin, "samples" if "N" in axes else "unbatched", keep=True)
        rate_used = f"resampled to {self.rate} Hz" if self.rate else f"{first_rate} Hz, not resampled"
        cut = f"clips of {clip_length} values" if length or self.seconds else "whole recordings"
        intake.notes.append(f"audio: {'mono' if channels == 1 else 'stereo'}, {rate_used}, {cut}")
        return intake.samples(f'"{source}" has no samples')


def _layout(name: str, kind: ValueType) -> tuple[str, int, int | None]:
    """The input's axes as letters of "NCT", its channels, and its length if that is fixed."""
    sizes = [size if isinstance(size, int) else None for size in kind.shape or (None, None)]
    if kind.dtype is None or kind.dtype.is_floating_point or kind.dtype == torch.int16:
        match sizes:
            case [length]:
                return "T", 1, length
            case [length, 1 | 2 as channels]:
                return "TC", channels, length
            case [2, length]:
                return "CT", 2, length
            case [_, length] if not lacks_batch(kind.shape or (), only_input=True):
                return "NT", 1, length
            case [_, 1 | 2 as channels, length]:
                return "NCT", channels, length
            case [_, length, 1 | 2 as channels]:
                return "NTC", channels, length
    raise InputError(f'input "{name}" takes {kind}, which is no waveform; compute its features in FILE.py:function')


def _clips(waveform: Waveform, length: int, *, pad: bool) -> Iterator[Waveform]:
    """Consecutive clips, without a shorter rest. A recording that is too short is one clip, with silence if `pad`."""
    if len(waveform) < length:
        yield np.pad(waveform, ((0, length - len(waveform)), (0, 0))) if pad else waveform
    for start in range(0, len(waveform) - length + 1, length):
        yield waveform[start : start + length]
