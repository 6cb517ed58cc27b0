"""The mathematics: a streaming covariance, and what its eigenvalues say."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

#: Elements widened to float64 at a time: few enough to stay in a CPU's cache, and more where a call costs more.
_CPU_CHUNK, _DEVICE_CHUNK = 1 << 17, 1 << 24


class Covariance:
    """Sums in float64, taken about the first observation so that a large mean cancels nothing."""

    def __init__(self) -> None:
        self.count = 0
        #: The observations that were left out, as they held NaN or infinity.
        self.skipped = 0
        self._origin = self._sum = self._products = torch.empty(0)

    def add(self, values: Tensor) -> None:
        """Take in a tensor with the features along its first axis, and observations along all the others."""
        values = values.cpu() if values.device.type == "mps" else values  # it has no float64
        room = max(_CPU_CHUNK if values.is_cpu else _DEVICE_CHUNK, 256 * len(values))
        for part in values.split(max(1, room * values.shape[1] // values.numel()), 1):
            block = part.to(torch.float64, copy=True, memory_format=torch.contiguous_format).flatten(1)
            if not block.sum().isfinite():
                finite = block.isfinite().all(0)
                self.skipped, block = self.skipped + int((~finite).sum()), block[:, finite]
            if block.numel():
                self._accumulate(block)

    def _accumulate(self, block: Tensor) -> None:
        if not self.count:
            self._origin, self._sum = block[:, :1].clone(), block.new_zeros(len(block))
            self._products = block.new_zeros(len(block), len(block))
        block = block.to(self._origin.device).sub_(self._origin)
        self._sum += block.sum(1)
        self._products.addmm_(block, block.T)
        self.count += block.shape[1]

    def matrix(self) -> Tensor:
        """The sample covariance, on the CPU."""
        centred = torch.addr(self._products, self._sum, self._sum, alpha=-1 / self.count).cpu()
        return centred.div_(max(self.count - 1, 1))

    def eigenvalues(self) -> NDArray[np.float64]:
        """Those of the sample covariance, largest first. What is only rounding error is zero."""
        values: NDArray[np.float64] = torch.linalg.eigvalsh(self.matrix()).flip(0).numpy()
        return np.where(values > max(values[0], 0) * len(values) * np.finfo(np.float64).eps, values, 0.0)


@dataclass(frozen=True, eq=False)
class Saturation:
    """One layer's outputs in one mode.

    - `eigenvalues`, `trace` and `log_determinant` are of the float64 covariance of all the period's outputs.
    - `intrinsic_dimension` is the fewest eigenvalues that explain `threshold` of the variance.
    - `saturation` is 100 × that ÷ `width`, and `simpson` is 100 × Σp² of the eigenvalues' shares.
    - `width` counts the features that were tracked, and `features` all that the layer has. `indices` names the tracked
      ones, if they are not all.
    - `covariance` is the matrix as `numpy.cov` gives it, if it was asked for.
    - `observations` counts the vectors seen. With no more than `width`, the dimension is only a lower bound.
    """

    layer: str
    #: "train" or "eval".
    mode: str
    #: Largest first.
    eigenvalues: NDArray[np.float64] = field(repr=False)
    threshold: float
    #: The vectors that were seen. The dimension is below this, so with fewer than `width` it is only a lower bound.
    observations: int
    #: All the layer's features: more than `width` where only a spread of them was tracked.
    features: int
    #: How a convolution's positions were reduced; None for other layers.
    reduction: str | None = None
    #: The sample covariance, [width, width], if it was asked for.
    covariance: NDArray[np.float64] | None = field(default=None, repr=False)
    #: The features that were tracked, in rising order; None if all were.
    indices: NDArray[np.int64] | None = field(default=None, repr=False)

    @property
    def width(self) -> int:
        return len(self.eigenvalues)

    @property
    def trace(self) -> float:
        return float(self.eigenvalues.sum())

    @property
    def log_determinant(self) -> float:
        return float(np.log(self.eigenvalues).sum()) if self.eigenvalues.all() else -math.inf

    @property
    def intrinsic_dimension(self) -> int:
        """The fewest eigenvalues that explain `threshold` of the variance."""
        explained = self.eigenvalues.cumsum()
        # The slack lets a share that equals the threshold count, whichever way it was rounded.
        return int((explained < explained[-1] * (self.threshold - 1e-12)).sum()) + 1 if explained[-1] else 0

    @property
    def saturation(self) -> float:
        """The intrinsic dimension as a percentage of the width."""
        return 100 * self.intrinsic_dimension / self.width

    @property
    def simpson(self) -> float:
        """100 × Σp², of the eigenvalues' shares p."""
        return 100 * float(np.square(self.eigenvalues / self.trace).sum()) if self.trace else 0.0
