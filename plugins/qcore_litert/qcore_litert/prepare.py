"""The pass that readies a float graph for LiteRT, and refuses before any work what it cannot write."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn import functional

import qcore
from qcore.onnx import Shapes, find_formula
from qcore_litert.fusion import joining
from qcore_litert.lowering.interface import lower
from qcore_litert.parts import separate_interleaved
from qcore_litert.target import LiteRtTarget

Function = Callable[[torch.Tensor], torch.Tensor]

#: By the gate inside it: an activation that is spelled out, and that LiteRT has as one operator.
_ACTIVATIONS: dict[str, tuple[Function, str, dict[str, Any]]] = {
    "HardSigmoid": (functional.hardswish, "HardSwish", {}),
    "Erf": (functional.gelu, "Gelu", {}),
    "Tanh": (lambda x: functional.gelu(x, approximate="tanh"), "Gelu", {"approximate": "tanh"}),
}
#: A part of an output that is this many times smaller than another is left with 32 codes or fewer.
_DROWNED = 8
_ADVICE_SAMPLES = 4


@dataclass(frozen=True)
class Prepare:
    """Write activations as LiteRT's operators, and list those that it lacks. The backend litert runs this itself."""

    def run(self, job: qcore.Job) -> None:
        if not isinstance(target := job.target, LiteRtTarget):
            raise qcore.InputError('the pass "prepare-litert" serves only the backend litert')
        graph, shapes = job.graph, Shapes(job.graph)
        for operation in graph.walk():
            if operation.kind in _ACTIVATIONS:
                _join_activation(job, operation, shapes)
        graph.prune()
        for operation in graph.walk():
            _simplify(graph, operation, shapes)
        graph.prune()
        if target.split_outputs:
            separate_interleaved(graph)
        lower(graph, qcore.QuantConfig(), replace(target, integer_io=False), job.registry)
        if target.split_outputs and not any(joining(graph, name) for name in graph.outputs):
            raise qcore.InputError("split_outputs needs an output that a Concat makes, and this model has none")
        if target.integer_io and not target.split_outputs and job.data:
            job.warnings += _drowned_parts(job)


def _simplify(graph: qcore.Graph, operation: qcore.Operation, shapes: Shapes) -> None:
    """Use the operators that have integer kernels."""
    second = graph.constant(operation, 1)
    if shapes.dtype(operation.outputs[0]) != torch.float32:
        return
    if operation.kind == "Div" and second is not None and second.reciprocal().isfinite().all():
        graph.replace(operation, "Mul", [operation.inputs[0], second.reciprocal()])
    elif operation.kind == "Neg":
        graph.replace(operation, "Mul", [operation.inputs[0], torch.tensor(-1.0)])
    elif operation.kind == "MatMul" and second is not None and shapes.rank(operation.inputs[0]) == second.ndim == 2:
        graph.replace(operation, "Gemm", operation.inputs)


def _join_activation(job: qcore.Job, gate: qcore.Operation, shapes: Shapes) -> None:
    graph, (function, kind, attributes) = job.graph, _ACTIVATIONS[gate.kind]
    formula = find_formula(job.executor(quantized=False), gate, function)
    if formula is None or shapes.dtype(formula.input) != torch.float32:
        return
    scalars = [graph.constants[name] for step in formula.steps for name in step.inputs if name in graph.constants]
    if all(scalar.ndim <= (shapes.rank(formula.input) or 0) for scalar in scalars):  # or they would add axes
        graph.replace(formula.steps[-1], kind, [formula.input], **attributes)


def _drowned_parts(job: qcore.Job) -> Iterator[str]:
    """Warn where one int8 scale cannot serve all parts of an output, as with a detector's boxes and scores."""
    executor = job.executor(quantized=False)
    for name in job.graph.outputs:
        concat = joining(job.graph, name)
        if concat is None or job.graph.outputs[name].dtype != torch.float32:
            continue
        with torch.no_grad():
            runs = [executor.run(feed, concat.inputs) for feed in job.samples.subset(_ADVICE_SAMPLES)]
        parts = [torch.cat([run[part].flatten() for run in runs]) for part in concat.inputs]
        spans = [float(values.max().clamp(min=0) - values.min().clamp(max=0)) for values in parts]
        if max(spans) > _DROWNED * min(spans):
            yield (
                f'"{name}" joins values that span {max(spans):.3g} with others that span {min(spans):.3g}, which one '
                "scale drowns; give them as separate outputs with --backend litert:integer_io=true,split_outputs=true"
            )
