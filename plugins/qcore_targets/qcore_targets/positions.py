"""The table of fix positions that goes with a file whose scales are all powers of two."""

from __future__ import annotations

import json
from pathlib import Path

import qcore
from qcore.onnx import QdqReader
from qcore_targets.shifts import position


def write_positions(file: qcore.Graph, path: Path) -> list[str]:
    """For each node, [bits, position] of each input and output, or null where it is float."""
    lifted, nodes = QdqReader(file).lift(), {}
    config = lifted.config

    def entry(quantizer: qcore.Quantizer | None) -> list[int] | None:
        return [quantizer.spec.bits, position(quantizer.scale)] if quantizer else None

    for operation in lifted.graph.walk():
        inputs = [entry(config.input(operation, index)) for index in range(len(operation.inputs))]
        outputs = [entry(config.output(operation, index)) for index in range(len(operation.outputs))]
        if bias := lifted.biases.get(operation.name):
            inputs[2] = [bias[0], position(bias[1])]
        if any(inputs) or any(outputs):
            nodes[operation.name] = {"type": operation.kind, "inputs": inputs, "outputs": outputs}
    rows = ",\n".join(f"  {json.dumps(name)}: {json.dumps(node)}" for name, node in nodes.items())
    table = path.with_name(f"{path.stem}.fix.json")
    table.write_text(f'{{"version": 1, "nodes": {{\n{rows}\n}}}}\n', encoding="utf-8")
    return [f"The fix positions are in {table.name}."]
