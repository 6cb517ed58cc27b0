"""The metric for waveforms."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore.errors import check_counts
from qcore.pipeline.metric import Claim, Example, Metric
from qcore.pipeline.sqnr import decibels

#: A waveform is at least this long, and an audio rate leaves neighbouring samples alike.
_SHORTEST_WAVEFORM, _LEAST_SMOOTHNESS = 2048, 0.3
#: A synthesizer makes at least this many samples of each frame or letter.
_LEAST_UPSAMPLING = 8


def _is_waveform(sample: Tensor) -> bool:
    wave = sample.flatten()
    if max(sample.shape) != len(wave) or len(wave) < _SHORTEST_WAVEFORM or wave.abs().max() > 1.5:
        return False
    centred = wave.mean().abs() < 0.2 * wave.std()
    return bool(centred and (wave[1:] * wave[:-1]).sum() > _LEAST_SMOOTHNESS * wave.square().sum())


def _is_synthesized(example: Example, waveform: Tensor) -> bool:
    """Whether the model upsamples to it from something far shorter, so that its phase is the model's own choice."""
    upsamples = any(operation.kind == "ConvTranspose" for operation in example.graph.walk())
    lengths = (length for given in example.feed.values() for length in getattr(given, "shape", ()))
    return upsamples and max(lengths, default=0) * _LEAST_UPSAMPLING <= waveform.numel()


@dataclass
class Spectrum(Metric):
    """The signal-to-noise ratio of a waveform's short-time magnitudes. It ignores phase, as the ear does.

    It replaces the floor on SQNR for a synthesizer, and adds to it for any other waveform.
    """

    #: The largest noise, as a share of the signal.
    tolerance: float = 0.01
    #: The samples in each frame.
    window: int = 512

    title = "SQNR of the spectrum"
    leniency = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(window=self.window)

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        for name, sample in example.first_sample.items():
            if _is_waveform(sample):
                yield Claim(name, 0.3, certain=_is_synthesized(example, sample))

    @property
    def chance(self) -> float:
        """That of silence."""
        return 1.0

    def _magnitudes(self, waveform: Tensor) -> Tensor:
        window, hop = torch.hann_window(self.window, device=waveform.device), max(self.window // 4, 1)
        frames = torch.stft(waveform.float(), self.window, hop, window=window, pad_mode="constant", return_complex=True)
        return frames.abs()

    def error(self, reference: Tensor, found: Tensor) -> float:
        return float(self.loss(reference, found))

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """A synthesizer's two waveforms may differ in length. What one lacks counts as silence."""
        waveforms = torch.nn.utils.rnn.pad_sequence([reference.flatten(), found.flatten()], batch_first=True)
        expected, given = self._magnitudes(waveforms)
        return super().residuals(expected.detach(), given)

    def show(self, error: float) -> str:
        return f"{decibels(1, error):.1f} dB"
