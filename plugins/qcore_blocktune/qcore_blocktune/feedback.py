"""Rounding with error feedback (Frantar et al. 2022), in the form that needs no inverse (Chee et al. 2023, LDLQ).

With H = U D Uᵀ and U unit upper triangular, the loss ΔᵀHΔ of a weight error Δ is Σₖ Dₖ (Δₖ + Σ_{j<k} Uⱼₖ Δⱼ)².
So feature after feature, the best code is the one nearest to the weight plus the feedback Σ_{j<k} Uⱼₖ Δⱼ.
A format that codes several features as one vector takes that step for all of them at once, and D is then block diagonal
(Tseng et al. 2024, QuIP#).

Weights and their grids are [groups, features, channels] throughout.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

import qcore
from qcore.quant import PAIR_LIMIT

#: Features whose feedback from all earlier ones is one matrix product.
_CHUNK = 64
#: The weights of the channels' covariance, and of its diagonal, in `stress_smooth_inputs`.
_SMOOTH_SHARE, _DISTRUST = 0.5, 2.5
#: Enough tenfold rises to take any damping past 1, where every finite Hessian can be factored.
_ATTEMPTS = 10


@dataclass(frozen=True)
class FactoredHessian:
    """A damped Hessian, factored with its features in the order of rounding: the largest diagonal first."""

    order: Tensor
    #: R with H = R Rᵀ, upper triangular.
    root: Tensor
    damping: float

    @classmethod
    def of(cls, hessian: Tensor, damping: float, run: int | None = None, vector: int = 1) -> FactoredHessian | None:
        """Raise the damping until the matrix is positive definite. None if it is not finite.

        Each `run` neighbouring features stay together in the order, where the largest of them would stand. So do
        each `vector` of those, which also keep their own order.
        """
        diagonal = hessian.diagonal(dim1=1, dim2=2).clamp(min=0)
        # Each feature is damped by its own size, so that a few huge ones do not drown the rest; the common share is for
        # those that these samples seldom or never excite.
        typical = diagonal.sqrt().mean(1, keepdim=True).square()
        sizes = diagonal + typical.where(typical > 1e-30, 1)
        vectors = _rising_order(diagonal.sum(0).view(-1, vector).amax(1), run and run // vector)
        rising = (vectors[:, None] * vector + torch.arange(vector, device=vectors.device).flip(0)).flatten()
        for _ in range(_ATTEMPTS):
            damped = hessian.index_select(1, rising).gather(2, rising.expand_as(hessian))
            damped.diagonal(dim1=1, dim2=2).add_(damping * sizes[:, rising])
            lower, failed = torch.linalg.cholesky_ex(damped)
            del damped  # for a wide layer, each of these matrices takes hundreds of megabytes
            if not failed.any() and lower.diagonal(dim1=1, dim2=2).isfinite().all():
                return cls(rising.flip(0), lower.flip(1, 2).contiguous(), damping)
            damping = max(damping * 10, 1e-6)
        return None

    def solve(self, right: Tensor) -> Tensor:
        """H⁻¹ times a matrix."""
        half = torch.linalg.solve_triangular(self.root, right[:, self.order], upper=True)
        solved: Tensor = torch.linalg.solve_triangular(self.root.mT, half, upper=False)
        return solved[:, self.order.argsort()]

    def stiffness(self) -> Tensor:
        """D, as [groups, features, 1]: what an error in each feature costs once the later ones have made up for it."""
        return self.root.diagonal(dim1=1, dim2=2).square()[:, self.order.argsort(), None]


def _rising_order(sizes: Tensor, run: int | None) -> Tensor:
    order = sizes.argsort(stable=True)
    if run is None:
        return order
    peaks = torch.stack([part.amax() for part in sizes.split(run)])
    ranks = peaks.argsort(stable=True).argsort()
    return order[ranks[order // run].argsort(stable=True)]


def stress_smooth_inputs(hessian: Tensor, positions: int, scarcity: float) -> Tensor:
    """A convolution's Hessian, plus that of inputs which are the same at all `positions` of the kernel.

    The error on such inputs is the same at neighbouring outputs, so later layers and pooling add it up where they
    average the rest away. `scarcity`, the features per row, says how far to distrust the channels' correlations.
    """
    groups, features, _ = hessian.shape
    blocks = hessian.reshape(groups, positions, features // positions, positions, -1)
    channels = blocks.diagonal(dim1=1, dim2=3).mean(-1)
    smooth = _SMOOTH_SHARE * channels + _DISTRUST * scarcity * channels.diagonal(dim1=1, dim2=2).diag_embed()
    return (blocks + smooth[:, None, :, None]).reshape(hessian.shape)


def round_with_feedback(
    weight: Tensor, factored: FactoredHessian, scale: Tensor, zero_point: Tensor, spec: qcore.QuantSpec
) -> Tensor:
    """The codes, as floats."""
    order, root = factored.order, factored.root
    weight, scale, zero_point = (part[:, order].contiguous() for part in (weight, scale, zero_point))
    codes, errors, size = torch.empty_like(weight), torch.empty_like(weight), spec.format.vector
    partners = _earlier_partners(order.tolist()) if spec.pair_bound else {}
    for start in range(0, len(order), _CHUNK):
        chunk = slice(start, start + _CHUNK)
        feedback, costs = _feedback(root[:, : chunk.stop, chunk], size)
        wanted = weight[:, chunk].baddbmm(feedback[:, :, :start], errors[:, :start])
        parts = (part[:, chunk].split(size, 1) for part in (weight, scale, zero_point, codes, errors))
        for number, (value, step, zero, code, error) in enumerate(zip(*parts, strict=True)):
            rows, place = slice(number * size, (number + 1) * size), start + number * size
            aim = wanted[:, rows].baddbmm_(feedback[:, rows, start:place], errors[:, start:place])
            code.copy_(spec.format.encode_vector(spec, aim, step, zero, costs[:, rows]))
            if (partner := partners.get(place)) is not None:
                code.clamp_(-PAIR_LIMIT - codes[:, partner, None], PAIR_LIMIT - codes[:, partner, None])
            torch.sub(value, spec.format.decode(spec, code, step, zero), out=error)
    return codes[:, order.argsort()]


def _feedback(columns: Tensor, size: int) -> tuple[Tensor, Tensor]:
    """For some columns of R, down to the diagonal: those rows of Uᵀ, and the diagonal of D as [groups, ·, 1]."""
    own = columns[:, -columns.shape[2] :]
    if size == 1:
        pivots = own.diagonal(dim1=1, dim2=2)[:, :, None]
        return columns.mT / pivots, pivots.square()
    vectors = torch.arange(own.shape[1], device=own.device) // size
    pivots = own * (vectors[:, None] == vectors)
    return torch.linalg.solve_triangular(pivots.mT, columns.mT, upper=False), pivots.square().sum(2, keepdim=True)


def _earlier_partners(order: list[int]) -> dict[int, int]:
    """For each place in the order, that of the feature's neighbour in its pair, if the neighbour is rounded first."""
    places = {feature: place for place, feature in enumerate(order)}
    partners = {place: places.get(feature ^ 1, place) for feature, place in places.items()}
    return {place: partner for place, partner in partners.items() if partner < place}
