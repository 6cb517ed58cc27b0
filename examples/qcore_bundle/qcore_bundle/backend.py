from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import onnx

import qcore
from qcore.onnx import Session, to_onnx
from qcore.pipeline import WrittenFile


@dataclass(frozen=True)
class Bundle:
    """One archive: a graph that takes its weights as inputs, and those weights as codes."""

    @property
    def target(self) -> qcore.Target:
        return qcore.Target("bundle", formats=frozenset({"int"}), weight_only=True, fixed_graph=True)

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        graph = graph.copy()
        arrays: dict[str, Any] = {}
        for port, quantizer in config.items():
            weight, name = graph.constants[port.value(graph)], graph.unique_name("weight")
            arrays[f"codes/{name}"] = quantizer.encode(weight).numpy()
            arrays[f"scale/{name}"], arrays[f"zero_point/{name}"] = quantizer.grid(weight)
            graph.inputs[name] = qcore.ValueType(weight.dtype, tuple(weight.shape))
            graph.set_input(graph[port.operation], port.position, name)
        graph.prune()  # drops the float weights
        arrays["graph"] = np.frombuffer(to_onnx(graph).SerializeToString(), np.uint8)
        with path.open("wb") as file:
            np.savez(file, **arrays)
        return ["The bundle's weights are decoded to float as it loads."]

    def open(self, file: WrittenFile) -> qcore.Runner:
        try:
            with np.load(file.path) as archive:
                return BundleRunner(dict(archive), file.threads)
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise qcore.InputError(f'"{file.path}" is not a whole bundle; export it again') from error


class BundleRunner(qcore.Runner):
    runtime = "the bundle's loader"

    def __init__(self, arrays: Mapping[str, Any], threads: int) -> None:
        self.session = Session(onnx.load_from_string(arrays["graph"].tobytes()), threads=threads)
        self.weights = {}
        for name in (key.removeprefix("codes/") for key in arrays if key.startswith("codes/")):
            steps = arrays[f"codes/{name}"].astype(np.float32) - arrays[f"zero_point/{name}"]
            self.weights[name] = steps * arrays[f"scale/{name}"]

    def run(self, feed: Mapping[str, Any]) -> dict[str, Any]:
        return self.session.run({**feed, **self.weights})
