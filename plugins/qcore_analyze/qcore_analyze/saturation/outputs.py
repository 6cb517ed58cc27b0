"""Which samples and time steps of a layer's output are taken."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pad_packed_sequence

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def last_steps(sequences: Tensor, lengths: Tensor | None = None) -> Tensor:
    """From [batch, time, features] to [batch, features]. A sequence of no length has no last step."""
    if lengths is None:
        return sequences[:, -1]
    ends = lengths.to(sequences.device, torch.int64) - 1
    rows = torch.arange(len(sequences), device=sequences.device)
    return sequences[rows, ends][ends >= 0]


def take_samples(
    layer: nn.Module, output: Tensor | PackedSequence, most: int | None, timesteps: str
) -> tuple[Tensor, int]:
    """The values of the first `most` samples, as `Features.add` takes them, and how many samples those are."""
    if isinstance(output, PackedSequence):
        padded, lengths = pad_packed_sequence(output, batch_first=True)
        padded, lengths = padded[:most], lengths[:most]
        if timesteps == "last":
            return last_steps(padded, lengths), len(lengths)
        is_step = torch.arange(padded.shape[1], device=lengths.device) < lengths[:, None]
        return padded[is_step.to(padded.device)], len(lengths)
    if output.is_nested:
        samples = output.unbind()[:most]
        return torch.cat(samples), len(samples)
    batch = _batch_first(layer, output)[:most]
    if timesteps == "last" and isinstance(layer, nn.RNNBase):
        batch = last_steps(batch)
    return batch, len(batch)


def _batch_first(layer: nn.Module, output: Tensor) -> Tensor:
    """An output with no batch axis is one sample."""
    if isinstance(layer, nn.RNNBase):
        if output.ndim == 2:
            return output[None]
        return output if layer.batch_first else output.transpose(0, 1)
    sample_axes = len(layer.kernel_size) + 1 if isinstance(layer, CONVOLUTIONS) else 1
    return output[None] if output.ndim == sample_axes else output
