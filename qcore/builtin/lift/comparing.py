"""The pass that says what became of a quantized source's scales."""

from __future__ import annotations

from dataclasses import dataclass

from qcore.builtin.lift.grids import grid_of, of_width, spread_grids
from qcore.builtin.lift.keeping import activation_quantizers
from qcore.builtin.lift.weights import is_exact
from qcore.errors import listing
from qcore.pipeline.job import Job


@dataclass(frozen=True)
class CompareScales:
    """Say which of a Q/DQ model's scales were `kept`, which were `refitted`, and which are `new`. It changes nothing.

    In `--json`, the details have those three lists for `weights`, by layer, and for `activations`, by value.
    """

    def run(self, job: Job) -> None:
        weights, activations = _compare_weights(job), _compare_activations(job)
        job.details["compare-scales"] = {"weights": weights, "activations": activations}
        job.notes.append(
            f"Kept the source's codes for {len(weights['kept'])} weights, and its scales for "
            f"{len(activations['kept'])} activations."
        )
        if job.data:
            job.notes.append("Accuracy is measured against the source, and speed against its float form.")
        for role, names in (("weights", weights), ("activations", activations)):
            if refitted := names["refitted"]:
                job.notes.append(
                    f"{job.target.name} cannot hold the source's scales for {len(refitted)} of the {role}, which were "
                    f"refitted: {listing(refitted, 3)}."
                )
            if new := names["new"]:
                job.notes.append(f"The source has no scales for {len(new)} of the {role}: {listing(new, 3)}.")


def _compare_weights(job: Job) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"kept": [], "refitted": [], "new": []}
    for layer in job.executor().layers():
        if layer.quantizer and layer.name not in job.graph.annotations.weight_grids:
            found["new"].append(layer.name)
        elif layer.quantizer:
            found["kept" if is_exact(layer.quantizer, layer.weight) else "refitted"].append(layer.name)
    return found


def _compare_activations(job: Job) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {"kept": [], "refitted": [], "new": []}
    grids = spread_grids(job.graph)
    for quantizer, ports in activation_quantizers(job).items():
        values = [port.value(job.graph) for port in ports]
        if theirs := of_width([grid for name in values for grid in grids.get(name, ())], quantizer.spec.bits):
            found["kept" if theirs == [grid_of(quantizer)] else "refitted"].append(values[0])
        elif values[0] not in job.graph.constants:
            found["new"].append(values[0])
    return found
