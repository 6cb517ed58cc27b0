"""What `qcore verify` says of a .tflite file."""

from __future__ import annotations

import statistics
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from ai_edge_litert import schema_py_generated as schema

import qcore
from qcore_litert.lowering.interface import INNER
from qcore_litert.verify.drift import first_lost
from qcore_litert.verify.exactness import gaps, inner_values
from qcore_litert.verify.reading import LiteFile, has_scales
from qcore_litert.verify.running import Runner

#: Each operator with weights, and which of its inputs is the data.
_LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 2}
#: Kernels round twice, or look values up in a table, so they may be a step off.
_TOLERATED_STEPS = 1.5
_TIMED_RUNS = 5


def verdict(graph: qcore.Graph, path: Path, feeds: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    file, samples = LiteFile(path), iter(feeds)
    with file.failures():
        runner, first = Runner(graph, file), next(samples)
        outputs = [runner.run(first), *map(runner.run, samples)]
        piece = next(runner.pieces(first))
        notes = [_kernels(file), f"One run takes {_milliseconds(runner):.3g} ms on one thread of this CPU."]
        values = inner_values(file, runner.encode(piece))
    found, warnings = list(gaps(file, values)), []
    if departing := next(((operator, steps) for operator, steps in found if steps > _TOLERATED_STEPS), None):
        layer, steps = _layer(runner, departing[0].outputs[0]), departing[1]
        warnings.append(f"{layer} is the first layer that departs from the simulation, by {steps:.3g} steps")
    elif found:
        notes.append(f"Each of its {len(found)} integer operators is within one step of the simulation.")
    if lost := first_lost(file, runner.executor, piece, values):
        warnings.append(f"the file loses the float model at {_layer(runner, lost[0])}, which has {lost[1]:.1f} dB")
    return {"outputs": outputs, "runtime": "LiteRT", "broken_rules": [], "notes": notes, "warnings": warnings}


def _kernels(file: LiteFile) -> str:
    counts, transposes = Counter[str](), 0
    for subgraph in file.model.subgraphs:
        operators = [(file.code(operator), operator) for operator in subgraph.operators or ()]
        decoded = {operator.outputs[0] for code, operator in operators if code == "DEQUANTIZE"}
        transposes += sum(code == "TRANSPOSE" for code, _ in operators)
        # The steps of an unrolled recurrent layer share its weight.
        data = {operator.inputs[1]: operator.inputs[_LAYERS[code]] for code, operator in operators if code in _LAYERS}
        for weight, index in data.items():
            if has_scales(subgraph.tensors[index]):
                counts["on integer kernels"] += 1
            elif subgraph.tensors[weight].type != schema.TensorType.FLOAT32:
                counts["with dynamic ranges"] += 1
            else:
                counts["weight-only" if weight in decoded else "not quantized"] += 1
    layers = ", ".join(f"{count} {mode}" for mode, count in counts.most_common()) or "none with weights"
    return f"Layers: {layers}; {transposes or 'no'} Transpose{'s' * (transposes > 1)}"


def _milliseconds(runner: Runner) -> float:
    times = []
    for _ in range(_TIMED_RUNS):
        start = time.perf_counter()
        runner.interpreter.invoke()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def _layer(runner: Runner, index: int) -> str:
    """The operator that makes a tensor, under the name of the model's layer if that can be found."""
    file, graph = runner.file, runner.graph
    code = next(file.code(operator) for operator in file.operators if index in operator.outputs)
    name = file.name(index).removesuffix(INNER)
    operation = current = graph.producer(name)
    while code in _LAYERS and current and not runner.executor.weights(current):  # past what was fused into it
        current = next(filter(None, map(graph.producer, current.inputs)), None)
    operation = current or operation
    return f'"{operation.name if operation else name}" ({code})'
