"""The metric for recognizers of speech or text that were trained with CTC: is the same text read?"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qcore.accuracy.metrics.logits import are_probabilities
from qcore.accuracy.metrics.pooled import Pooled
from qcore.accuracy.metrics.sources import source_of
from qcore.errors import InputError
from qcore.execute.padding import batch_size
from qcore.pipeline.metric import Claim, Example

#: The digits and a blank.
_FEWEST_CLASSES = 11
_FEWEST_FRAMES = 8
#: The blank takes at least this share of the frames.
_LEAST_BLANK = 0.2
#: CTC gives each character a spike. Classes that last for more frames than this are something else, such as speakers.
_LONGEST_SPIKE = 3.0
#: With fewer characters than this in all samples together, one error is past the usual limit.
_FEWEST_CHARACTERS = 50
_LEAST_PROBABILITY = 1e-6


@dataclass
class Ctc(Pooled):
    """The edits that turn the float model's text into the new one, as a share of its characters.

    It takes logits or probabilities, and decodes greedily: each frame's best class, without repeats and blanks.

    It is chosen for a model of sound or pictures whose frames are sure of their class, and show short spikes between
    blanks. Behind a Softmax it takes the place of the floor on SQNR; bare logits keep that floor.
    """

    #: The largest character error rate against the float model's text.
    tolerance: float = 0.02
    #: The class that stands for no character. By default it is the commonest in the first sample.
    blank: int | None = None
    #: Whether the output is [frames, batch, classes], and not [batch, frames, classes].
    time_major: bool = False

    title = "character error rate"
    leniency = 6.0

    @classmethod
    def claims(cls, example: Example) -> Iterator[Claim]:
        has_signal = any(getattr(given, "ndim", 0) > 1 and _is_float(given) for given in example.feed.values())
        batch = batch_size(example.feed, example.batched)
        for name, value in example.floats.items():
            source = source_of(example.graph, name)
            if source and source.kind == "Transpose":
                source = source_of(example.graph, source.inputs[0])
            if not (has_signal and source and value.ndim == 3 and batch in value.shape[:2]):
                continue
            is_normalized = source.kind in ("Softmax", "LogSoftmax")
            time_major = len(value) != batch
            frames = value.transpose(0, 1) if time_major else value
            if (is_normalized or source.kind in ("MatMul", "Gemm", "Conv")) and (
                blank := _blank_of(frames)
            ) is not None:
                yield Claim(name, 0.65, {"blank": blank, "time_major": time_major}, certain=is_normalized)

    @property
    def suffices(self) -> bool:
        return self.total >= _FEWEST_CHARACTERS

    @property
    def caveat(self) -> str | None:
        return None if self.total else "no sample has any text, so nothing shows that it is read; give some that do"

    def read(self, values: Mapping[str, Tensor], name: str) -> Tensor:
        return values[name].transpose(0, 1) if self.time_major else values[name]

    def _text(self, frames: Tensor) -> Tensor:
        if frames.ndim < 2:
            raise InputError(f'the metric "ctc" needs frames of classes, not an output of shape {list(frames.shape)}')
        best, classes = frames.argmax(-1).flatten(), frames.shape[-1]
        if self.blank is None:
            self.blank = int(best.bincount().argmax())
        if not -classes <= self.blank < classes:
            raise InputError(f'the metric "ctc" finds no blank {self.blank} among {classes} classes')
        spikes = best.unique_consecutive()
        return torch.masked_select(spikes, spikes != self.blank % classes)

    def add(self, sample: int, reference: Tensor, found: Tensor) -> None:
        expected, given = self._text(reference), self._text(found)
        self.count(sample, edit_distance(expected, given), len(expected) or len(given))

    def residuals(self, reference: Tensor, found: Tensor) -> Tensor:
        sides = reference.float(), found.float()
        if are_probabilities(sides[0]):
            sides = sides[0].clamp(min=_LEAST_PROBABILITY).log(), sides[1].clamp(min=_LEAST_PROBABILITY).log()
        return self.flip_residuals(sides[0].log_softmax(-1), sides[1].log_softmax(-1), len(self._text(reference)))

    def show(self, error: float) -> str:
        return f"{error:.1%}"

    def describe(self) -> str:
        same = sum(error == 0 for error in self.errors.values())
        edits = f"{self.lost:.0f} of {self.total:.0f} characters differ"
        return f"{same} of {len(self.errors)} texts are the same; {edits}, {self.show(self.mean)}"

    def figures(self) -> dict[str, float]:
        return {"characters": self.total, "edits": self.lost}


def edit_distance(one: Tensor, other: Tensor) -> int:
    """Levenshtein's, a row of the table at a time. Insertions run along the row, as a running minimum."""
    steps = torch.arange(len(other) + 1, device=other.device)
    row = steps
    for symbol in one:
        row = torch.cat([row[:1] + 1, torch.minimum(row[:-1] + (other != symbol), row[1:] + 1)])
        row = (row - steps).cummin(0).values + steps
    return int(row[-1])


def _is_float(given: object) -> bool:
    return isinstance(given, Tensor) and given.is_floating_point()


def _blank_of(frames: Tensor) -> int | None:
    """The blank of [batch, frames, classes], if these look like CTC's."""
    if frames.shape[1] < _FEWEST_FRAMES or frames.shape[2] < _FEWEST_CLASSES or not frames.numel():
        return None
    sureness, best = (frames if are_probabilities(frames) else frames.softmax(-1)).max(-1)
    blank = int(best.flatten().bincount().argmax())
    classes, lengths = best.flatten().unique_consecutive(return_counts=True)
    spikes = lengths[classes != blank].float()
    is_spiky = len(spikes) > 0 and spikes.mean() <= _LONGEST_SPIKE
    return blank if is_spiky and sureness.median() > 0.5 and (best == blank).float().mean() >= _LEAST_BLANK else None
