from dataclasses import dataclass

import torch

import qcore
from qcore.calibration import input_rows


@dataclass(frozen=True)
class RoundByOutput:
    """Round each weight up or down, whichever leaves less error in the layer's output on the samples."""

    samples: int = 64

    def run(self, job: qcore.Job) -> None:
        layers = job.executor().layers()
        for layer, batches in input_rows(job, layers, job.fitting(self.samples)):
            if layer.quantizer is None or not layer.quantizer.spec.format.uniform:
                continue
            groups, features, _ = layer.matrix.shape
            hessian = torch.zeros(groups, features, features)
            for rows in batches:
                hessian += (rows.mT @ rows).cpu()
            layer.set_codes(choose_codes(layer, layer.quantizer.spec, hessian))


def choose_codes(layer: qcore.Layer, spec: qcore.QuantSpec, hessian: torch.Tensor) -> torch.Tensor:
    """Coordinate descent on the output's squared error, which is errorᵀ · hessian · error for each channel."""
    # Damping keeps a weight near its own value where the samples say little about its feature.
    hessian = hessian + (0.01 * hessian.diagonal(dim1=1, dim2=2).mean() + 1e-12) * torch.eye(hessian.shape[1])
    scale, zero_point = layer.grid()
    exact = (layer.matrix / scale + zero_point).clamp(spec.lowest, spec.highest)
    codes = exact.round()
    error = (codes - exact) * scale
    for _ in range(3):
        for k in range(hessian.shape[1]):
            slope = (hessian[:, k, None] @ error)[:, 0]
            best = codes[:, k] - slope / (hessian[:, k, k, None] * scale[:, k])
            codes[:, k] = best.round().clamp(exact[:, k].floor(), exact[:, k].ceil())
            error[:, k] = (codes[:, k] - exact[:, k]) * scale[:, k]
    return codes
