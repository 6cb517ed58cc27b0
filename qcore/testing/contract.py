"""What every backend must do, as one test that its author can run."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import torch

from qcore.errors import InputError
from qcore.graph.graph import Graph
from qcore.graph.writing import to_onnx, write_onnx
from qcore.pipeline.backend import load_backend
from qcore.pipeline.result import Result, load_result
from qcore.pipeline.stages import quantize
from qcore.plugin.registry import Registry
from qcore.testing.builder import GraphBuilder
from qcore.testing.checks import run_in_runtime, sqnr

Feeds = list[dict[str, torch.Tensor]]

#: Below what any 8-bit scheme reaches on these models, and far above what a wrong scale leaves.
_USABLE_DB = 15
#: A runtime may round ties otherwise than the simulator, and later layers spread that.
_AGREEING_DB = 25
#: Formats that a recipe may pin. A backend must deliver each, or refuse it.
_PINS: list[tuple[str, dict[str, Any]]] = [
    ("weights", {"granularity": "channel"}),
    ("weights", {"granularity": "tensor"}),
    ("weights", {"bits": 4}),
    ("activations", {"bits": 16}),
    ("activations", {"symmetric": False}),
    ("activations", {"power_of_two": True}),
    ("activations", {"dynamic": True}),
]


def check_backend(name: str, registry: Registry | None = None, *, suffix: str = ".onnx") -> None:
    """Raise an `AssertionError` unless the backend `NAME[:key=value,…]` keeps its side of the contract.

    - `int8` works, gives some layer an integer kernel and each a reason, and honours `keep_float`.
    - An export changes neither graph nor config, and is the same again from a saved run.
    - The file breaks none of the backend's own rules, and computes what was simulated. It is run by the backend's
      `verify` if that gives outputs, and else by ONNX Runtime.
    - A pinned format is delivered, or refused with an `InputError`.

    `suffix` ends the name of the file that is written.
    """
    registry = registry or Registry()
    for graph, feeds in _models():
        result = quantize(graph, feeds, backend=name, keep_float=["kept"], registry=registry)
        layers = {layer["name"]: layer for layer in result.report["layers"]}
        assert layers["kept"]["mode"] == "float", f"{name} quantizes a layer that was to stay float"
        assert all(layer["reason"] for layer in layers.values()), f"{name} leaves a layer without a reason"
        assert layers["wide"]["mode"] in ("integer", "dynamic"), f"{name} gives a plain layer no integer kernel"
        worst = min(output["sqnr_db"] for output in result.report["outputs"])
        assert worst >= _USABLE_DB, f"int8 on {name} leaves an output at {worst} dB"
        _check_export(result, graph, feeds[:2], suffix)
    for role, pin in _PINS:
        _check_pin(name, registry, role, pin)


def _models() -> Iterator[tuple[Graph, Feeds]]:
    net = GraphBuilder()
    stem = net.op("Relu", net.conv(net.input("batch", 3, 32, 32), 32))
    inner = net.op("Relu", net.conv(net.op("MaxPool", stem, kernel_shape=[2, 2], strides=[2, 2]), 32, name="wide"))
    block = net.op("Relu", net.op("Add", net.conv(inner, 32, bias=False), inner))
    relu6 = net.op("Clip", net.conv(block, 32, group=32), torch.tensor(0.0), torch.tensor(6.0))
    joined = net.conv(net.op("Concat", relu6, block, axis=1), 16, 1)
    rare = net.conv(net.op("Softplus", joined), 16, 1, name="kept")
    yield net.build(net.linear(net.op("Flatten", net.op("GlobalAveragePool", rare)), 10), joined), net.samples(4)

    net = GraphBuilder(opset=13)
    hidden = net.op("Gemm", net.input("batch", 256), net.random(256, 256, scale=0.1), net.random(256), name="wide")
    hidden = net.linear(net.op("Relu", hidden), 64, bias=False)
    yield net.build(net.linear(net.op("Tanh", hidden), 8, name="kept")), net.samples(4, 8)


def _state(result: Result) -> tuple[bytes, list[Any]]:
    grids = [
        (port, q.spec, *(None if part is None else part.tolist() for part in (q.scale, q.zero_point, q.codes)))
        for port, q in result.config.items()
    ]
    return to_onnx(result.graph).SerializeToString(), grids


def _check_export(result: Result, graph: Graph, feeds: Feeds, suffix: str) -> None:
    name, before = result.backend, _state(result)
    with tempfile.TemporaryDirectory() as scratch:
        first, second = (Path(scratch, folder, f"model{suffix}") for folder in ("first", "second"))
        first.parent.mkdir()
        second.parent.mkdir()
        export = result.export(first)
        assert first in export.files, f"{name} does not write the file that it is asked for"
        assert all(isinstance(note, str) and len(note) > 1 for note in export.notes), f"{name} must return sentences"
        assert _state(result) == before, f"{name} changes the graph or the config as it writes"
        result.save(run := Path(scratch, "run.qcore"))
        again = load_result(run, registry=result.registry).export(second)
        assert [f.name for f in export.files] == [f.name for f in again.files], f"{name} writes other files from a run"
        if suffix == ".onnx":  # a vendor's own serializer may number its nodes anew each time
            same = all(
                one.read_bytes() == other.read_bytes() for one, other in zip(export.files, again.files, strict=True)
            )
            assert same, f"{name} writes other bytes from the saved run"
            onnx.checker.check_model(first, full_check=True)

        write_onnx(graph, original := Path(scratch, "original.onnx"))
        verify = getattr(load_backend(name, result.registry), "verify", None)
        verdict = verify(original, first, feeds) if verify else {}
        assert not verdict.get("broken_rules"), f"{name} breaks its own rules: {verdict['broken_rules']}"
        found = list(verdict.get("outputs") or (run_in_runtime(first, feed, optimize=False) for feed in feeds))
    simulated = [result.run(feed) for feed in feeds]
    for output in graph.outputs:
        ratio = sqnr(*([outputs[output] for outputs in run] for run in (simulated, found)))
        assert ratio >= _AGREEING_DB, f'the file of {name} differs from the simulation: "{output}" has {ratio:.1f} dB'


def _check_pin(name: str, registry: Registry, role: str, pin: dict[str, Any]) -> None:
    graph, feeds = list(_models())[-1]
    recipe = {"extends": "float", "weights": {"quantize": True}, "activations": {"quantize": True}} | {role: pin}
    try:
        result = quantize(graph, feeds, recipe, name, registry=registry)
    except InputError:
        return
    quantizer = result.config.input("wide", int(role == "weights"))
    delivered = quantizer and all(getattr(quantizer.spec, key) == value for key, value in pin.items())
    assert delivered, f"{name} neither delivers nor refuses {role} with {pin}"
