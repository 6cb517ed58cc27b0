"""A .tflite file as a runner, and what `qcore verify` says of it."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from ai_edge_litert import schema_py_generated as schema

import qcore
from qcore.pipeline import Findings, WrittenFile, stopwatch
from qcore_litert.lowering.interface import INNER
from qcore_litert.verify.drift import first_lost
from qcore_litert.verify.exactness import gaps, inner_values
from qcore_litert.verify.reading import LiteFile, has_scales, invoke
from qcore_litert.verify.running import Adapter, Feed

#: Each operator with weights, and which of its inputs is the data.
_LAYERS = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 0, "FULLY_CONNECTED": 0, "TRANSPOSE_CONV": 2}
#: Kernels round twice, or look values up in a table, so they may be a step off.
_TOLERATED_STEPS = 1.5
_TIMED_RUNS = 5


class LiteRunner(qcore.Runner):
    runtime = "LiteRT"

    def __init__(self, written: WrittenFile) -> None:
        self._file = LiteFile(written.path)
        with self._file.failures():
            self._adapter = Adapter(qcore.Executor(written.graph, registry=written.registry), self._file)

    def accepted(self, samples: qcore.Samples) -> qcore.Samples:
        return self._adapter.fixed_sizes().fit(samples)

    def run(self, feed: Feed) -> Mapping[str, Any]:
        with self._file.failures():
            return self._adapter.run(feed)

    def timer(self, feed: Feed) -> Callable[[], float]:
        adapter = self._adapter
        with self._file.failures():
            invoke(adapter.interpreter, adapter.encode(next(adapter.pieces(feed))))
        return stopwatch(adapter.interpreter.invoke, on_this_thread=True)

    def inspect(self, feed: Feed) -> Findings:
        file, adapter = self._file, self._adapter
        with file.failures():
            piece = next(adapter.pieces(feed))
            timer = self.timer(feed)
            milliseconds = statistics.median(timer() for _ in range(_TIMED_RUNS))
            notes = [_kernels(file), f"One run takes {milliseconds:.3g} ms on one thread of this CPU."]
            values = inner_values(file, adapter.encode(piece))
        found, warnings = list(gaps(file, values)), []
        if departing := next(((operator, steps) for operator, steps in found if steps > _TOLERATED_STEPS), None):
            layer, steps = _layer(adapter, departing[0].outputs[0]), departing[1]
            warnings.append(f"{layer} is the first layer that departs from the simulation, by {steps:.3g} steps")
        elif found:
            notes.append(f"Each of its {len(found)} integer operators is within one step of the simulation.")
        if lost := first_lost(file, adapter.executor, piece, values):
            warnings.append(f"the file loses the float model at {_layer(adapter, lost[0])}, which has {lost[1]:.1f} dB")
        return Findings(notes=notes, warnings=warnings)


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


def _layer(adapter: Adapter, index: int) -> str:
    """The operator that makes a tensor, under the name of the model's layer if that can be found."""
    file, graph = adapter.file, adapter.graph
    code = next(file.code(operator) for operator in file.operators if index in operator.outputs)
    name = file.name(index).removesuffix(INNER)
    operation = current = graph.producer(name)
    while code in _LAYERS and current and not adapter.executor.weights(current):  # past what was fused into it
        current = next(filter(None, map(graph.producer, current.inputs)), None)
    operation = current or operation
    return f'"{operation.name if operation else name}" ({code})'
