"""The metric for waveforms."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from qcore.accuracy.fidelity import decibels
from qcore.errors import check_counts
from qcore.pipeline.metric import Metric


@dataclass
class Spectrum(Metric):
    """The signal-to-noise ratio of a waveform's short-time magnitudes. It ignores phase, as the ear does."""

    #: The largest noise, as a share of the signal.
    tolerance: float = 0.01
    #: The samples in each frame.
    window: int = 512

    title = "SQNR of the spectrum"
    leniency = 10.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(window=self.window)

    def _magnitudes(self, waveform: Tensor) -> Tensor:
        window = torch.hann_window(self.window, device=waveform.device)
        hop = max(self.window // 4, 1)
        return torch.stft(
            waveform.float(), self.window, hop, window=window, pad_mode="constant", return_complex=True
        ).abs()

    def error(self, reference: Tensor, found: Tensor) -> float:
        return float(self.loss(reference, found))

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        """A synthesizer's two waveforms may differ in length. What one lacks counts as silence."""
        waveforms = torch.nn.utils.rnn.pad_sequence([reference.flatten(), found.flatten()], batch_first=True)
        expected, given = self._magnitudes(waveforms)
        return super().residuals(expected.detach(), given)

    def show(self, error: float) -> str:
        return f"{decibels(1, error):.1f} dB"
