"""Which part of a batch is each sample's, and which is padding by its attention mask and counts in no statistic."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import torch
from torch import Tensor

from qcore.execute.samples import Samples

_MASK_NAME = re.compile("mask", re.IGNORECASE)
#: PyTorch's own attention takes masks that are true at the padding.
_INVERTED_NAME = re.compile("padding", re.IGNORECASE)


def real_rows(feed: Mapping[str, Any], value: Any) -> Tensor | None:
    """A boolean mask that broadcasts against a value computed from `feed`, or None if no part of it is padding."""
    if not isinstance(value, Tensor) or value.ndim < 2:
        return None
    for mask in _masks(feed):
        batch, length = mask.shape
        if value.ndim == 2 and len(value) == batch * length:  # tokens in rows, as a Gemm takes them
            return mask.reshape(-1, 1).to(value.device)
        if value.ndim > 2 and len(value) == batch and length in value.shape[1:]:
            shape = [batch, *[1] * (value.ndim - 1)]
            shape[value.shape.index(length, 1)] = length
            return mask.reshape(shape).to(value.device)
    return None


def has_mask(inputs: Iterable[str]) -> bool:
    """Whether one of a model's inputs may mark padding."""
    return any(map(_MASK_NAME.search, inputs))


def padding_value(name: str) -> int:
    """What an input of this name holds where it is padded."""
    return int(bool(_MASK_NAME.search(name) and _INVERTED_NAME.search(name)))


def _masks(feed: Mapping[str, Any]) -> list[Tensor]:
    """The masks of shape [batch, length] that hide something."""
    masks = []
    for name, given in feed.items():
        if not _MASK_NAME.search(name) or getattr(given, "ndim", 0) != 2:
            continue
        mask = torch.as_tensor(given)
        if not ((mask == 0) | (mask == 1)).all():
            continue
        mask = (mask == 0) if _INVERTED_NAME.search(name) else (mask == 1)
        if mask.all() or not mask.any(1).all() or not _is_one_run(mask):
            continue
        masks.append(mask)
        # With a cache, a decoder's mask also covers the past, and its values only the new tokens.
        ids = (value for other, value in feed.items() if other != name and getattr(value, "ndim", 0) == 2)
        masks += [mask[:, -value.shape[1] :] for value in ids if 1 < value.shape[1] < mask.shape[1]][:1]
    return masks


def _is_one_run(mask: Tensor) -> bool:
    """Whether the padding lies only at the ends, unlike in a mask of pixels or of features."""
    starts = mask[:, 1:] & ~mask[:, :-1]
    return bool((starts.sum(1) + mask[:, 0] == 1).all())


def without_padding(feed: Mapping[str, Any], value: Tensor) -> Tensor:
    """The real positions of a value along its first axis, if it has padding; else the value itself."""
    mask = real_rows(feed, value)
    if mask is None:
        return value
    if value.ndim == 2:
        return value[mask[:, 0]]
    axis = _token_axis(mask)
    return value.movedim(axis, 1)[mask.reshape(len(mask), -1)]


@runtime_checkable
class _Fillable(Protocol):
    @property
    def filling(self) -> int:
        """How many repeats bring a batch to the size that the model demands."""


def are_batched(samples: Samples) -> bool:
    """Whether a feed's first axis counts its samples, unlike that of a waveform [T] or of an image [3, H, W]."""
    first = samples.batches[0]
    is_filled = isinstance(first, _Fillable) and first.filling > 0
    return max(samples.sizes) > 1 or is_filled or batch_size(first.read(), batched=True) == 1


def batch_size(feed: Mapping[str, Any], batched: bool) -> int:
    lengths = (len(value) for value in feed.values() if getattr(value, "ndim", 0))
    return next(lengths, 1) if batched else 1


def as_batch(value: Tensor, batched: bool) -> Tensor:
    """A value with its samples along the first axis. A model without that axis may still have added one of 1."""
    return value if batched or value.shape[:1] == (1,) else value[None]


def tokens_per_sample(feed: Mapping[str, Any], output_shapes: Iterable[Sequence[int]]) -> float:
    """The mean length of a feed's texts, if the model has an output for each token; else 1."""
    lengths = {shape[1] for shape in output_shapes if len(shape) == 3}
    for ids in feed.values():
        if isinstance(ids, Tensor) and ids.ndim == 2 and not ids.is_floating_point() and ids.shape[1] in lengths:
            return without_padding(feed, ids[..., None]).numel() / len(ids)
    return 1


def by_sample(feed: Mapping[str, Any], value: Tensor, batched: bool) -> list[Tensor]:
    """Each sample's part of a value, without its padding. A value with no batch axis counts as one sample's."""
    batch, mask = batch_size(feed, batched), real_rows(feed, value)
    if mask is not None and value.ndim == 2:
        rows = zip(value.unflatten(0, (batch, -1)), mask.reshape(batch, -1), strict=True)
        return [tokens[real][None] for tokens, real in rows]
    if value.ndim == 0 or len(value) != batch:
        return [as_batch(value, batched)]
    if mask is None:
        return list(value.split(1))
    rows = zip(value.split(1), mask.reshape(batch, -1), strict=True)
    return [sample.index_select(_token_axis(mask), real.nonzero()[:, 0]) for sample, real in rows]


def _token_axis(mask: Tensor) -> int:
    return max(range(1, mask.ndim), key=mask.size)
