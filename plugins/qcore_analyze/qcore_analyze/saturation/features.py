"""From a layer's outputs to observations of a bounded number of features."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from numbers import Integral, Real

import torch
from torch import Tensor

import qcore
from qcore.errors import suggest
from qcore_analyze.saturation.spectrum import Covariance, Saturation

log = logging.getLogger(__name__)


def _median(values: Tensor) -> Tensor:
    """torch's own takes the lower of two middle values."""
    return (values.median(2).values.double() - values.neg().median(2).values.double()) / 2


#: From [batch, channels, positions] to a tensor with the features along its second axis.
REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "channelwise": lambda values: values,
    "mean": lambda values: values.mean(2, dtype=torch.promote_types(values.dtype, torch.float32)),
    "max": lambda values: values.amax(2),
    "median": _median,
    "flatten": lambda values: values.flatten(1),
}
_TIMESTEPS = ("all", "last")


def check_count(name: str, value: object) -> None:
    if not isinstance(value, Integral) or int(value) < 1:
        raise qcore.InputError(f"{name} must be a whole number of at least 1, not {value!r}")


@dataclass(frozen=True)
class Settings:
    threshold: float = 0.99
    reduction: str = "channelwise"
    max_width: int = 4096
    timesteps: str = "all"
    covariance: bool = False

    def __post_init__(self) -> None:
        threshold: object = self.threshold
        if not isinstance(threshold, Real) or not 0 < float(threshold) <= 1:
            raise qcore.InputError(f"the threshold is a share above 0 and up to 1, such as 0.99, not {threshold!r}")
        if self.reduction not in REDUCTIONS:
            hint = suggest(str(self.reduction), REDUCTIONS)
            raise qcore.InputError(f'there is no reduction "{self.reduction}"{hint}')
        check_count("max_width", self.max_width)
        if self.timesteps not in _TIMESTEPS:
            raise qcore.InputError(f'timesteps is "all" or "last", not {self.timesteps!r}')


class Features:
    """The statistics of one layer in one mode. `notify` is told in a sentence what was left out."""

    def __init__(self, layer: str, settings: Settings, spatial: bool, notify: Callable[[str], None]) -> None:
        self._layer, self._settings, self._notify = layer, settings, notify
        self._reduction = settings.reduction if spatial else None
        self._covariance, self._features = Covariance(), 0
        self._indices: Tensor | None = None

    # Every update is in this mode, since sums that began inside the user's could not be changed outside it.
    @torch.inference_mode()
    def add(self, output: Tensor) -> None:
        """A spatial layer's output is [batch, channels, …]; any other has its features last."""
        if not output.numel():
            return
        if self._reduction:
            values = REDUCTIONS[self._reduction](output.reshape(*output.shape[:2], -1)).transpose(0, 1)
        else:
            values = output.reshape(-1, output.shape[-1]).T
        features, most = len(values), self._settings.max_width
        self._features = self._features or features
        if features != self._features:
            self._notify(f'the width of "{self._layer}" varies; outputs of another width than the first are left out')
            return
        if features > most:
            self._notify(f'"{self._layer}" is {features} wide; only {most} of its features are tracked (max_width)')
            # By chance and not by stride, which could fall on one position of every channel.
            chosen = torch.randperm(features, generator=torch.Generator().manual_seed(0), device="cpu")[:most]
            self._indices = chosen.sort().values
            values = values[self._indices]
        self._covariance.add(values)
        if self._covariance.skipped:
            self._notify(f'"{self._layer}" gave NaN or infinity; those observations are left out')

    @torch.inference_mode()
    def result(self, mode: str) -> Saturation | None:
        if not (count := self._covariance.count):
            return None
        return Saturation(
            layer=self._layer,
            mode=mode,
            eigenvalues=self._covariance.eigenvalues(),
            threshold=self._settings.threshold,
            observations=count,
            features=self._features,
            reduction=self._reduction,
            covariance=self._covariance.matrix().numpy() if self._settings.covariance else None,
            indices=None if self._indices is None else self._indices.numpy(),
        )


def warning_once() -> Callable[[str], None]:
    """A function that logs each sentence the first time that it is given it."""
    return cache(partial(log.warning, "%s"))
