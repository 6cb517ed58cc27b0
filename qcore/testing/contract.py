"""What every backend must do, as one test that its author can run."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import onnx
import torch
from torch import Tensor

from qcore.errors import InputError
from qcore.execute.executor import Executor
from qcore.graph.graph import Graph
from qcore.graph.writing import to_onnx
from qcore.onnx.runner import OnnxRunner
from qcore.pipeline.backend import Checking, Runnable, backend_entry, load_backend, open_runner, refuse_old_verify
from qcore.pipeline.job import Job
from qcore.pipeline.result import Result, load_result
from qcore.pipeline.runner import MissingRuntime, Runner, WrittenFile
from qcore.pipeline.stages import finish, quantize, start
from qcore.plugin.entries import FormatEntry
from qcore.plugin.registry import Registry
from qcore.quant.formats import STANDARD, NumberFormat
from qcore.quant.spec import QuantSpec
from qcore.scratch import scratch_folder
from qcore.testing.builder import GraphBuilder

Feeds = list[dict[str, Tensor]]

#: Below what any 8-bit scheme reaches on these models, and far above what a wrong scale leaves.
_USABLE_DB = 15
#: A runtime may round ties otherwise than the simulator, and later layers spread that.
_AGREEING_DB = 25
#: The same for an output of integers: the share of them that is equal.
_AGREEING_SHARE = 0.9
#: Formats that a recipe may pin. A backend must deliver each, or refuse it.
_PINS: list[tuple[str, dict[str, Any]]] = [
    ("weights", {"granularity": "channel"}),
    ("weights", {"granularity": "tensor"}),
    ("weights", {"bits": 4}),
    ("activations", {"bits": 16}),
    ("activations", {"symmetric": False}),
    ("activations", {"power_of_two": True}),
]


class _Cubes(NumberFormat):
    """A format that no backend knows. Written as plain integers, it gives other values."""

    name = "cubes"

    def limits(self, spec: QuantSpec) -> tuple[float, float]:
        return -100, 100

    def encode(self, spec: QuantSpec, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return (x / scale).abs().pow(1 / 3).copysign(x).round().clamp(*self.limits(spec))

    def decode(self, spec: QuantSpec, codes: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
        return codes**3 * scale


def check_backend(
    name: str,
    registry: Registry | None = None,
    *,
    suffix: str = ".onnx",
    models: Iterable[tuple[Graph, Feeds]] | None = None,
) -> list[str]:
    """Raise an `AssertionError` unless the backend `NAME[:key=value,…]` does what it claims.

    - Its default recipe works, gives each layer a reason, and honours `keep_float`. A plain layer gets an integer
      kernel or, if the target is `weight_only`, a quantized weight.
    - An export changes neither graph nor config, and is the same again from a saved run.
    - The file breaks none of the backend's own rules, and computes what was simulated. It is run by the backend's
      runner, or without one by ONNX Runtime if it is ONNX.
    - A pinned format is delivered, or refused with an `InputError`.
    - Each of the target's own `formats` is written as what it is, and an unknown one is refused by name.

    It returns a sentence for each thing that it could not check, as when the backend has no runner or its runtime is
    not installed, and warns of each too.

    `suffix` ends the name of the file, where the backend has several endings. `models` are pairs of a graph and its
    feeds, for a backend that takes only some kinds. The layer "kept", or else the last, is to stay float in each, and
    "wide", or else the first, to be quantized.
    """
    registry = (registry or Registry()).copy()
    registry.register(FormatEntry(_Cubes.name, _Cubes), "check_backend")
    entry, backend = backend_entry(name, registry), load_backend(name, registry)
    refuse_old_verify(backend, name)
    target = backend.target
    if entry.folder:
        suffix = ""
    elif entry.endings and suffix not in entry.endings:
        suffix = entry.endings[0]
    cases = list(models or _models())
    unchecked: list[str] = []
    for graph, feeds in cases:
        wide, kept = _subjects(graph, registry)
        job = start(graph, feeds, backend=name, keep_float=[kept], registry=registry)
        result = finish(job)
        layers = {layer["name"]: layer for layer in result.report["layers"]}
        assert layers[kept]["mode"] == "float", f"{name} quantizes a layer that was to stay float"
        assert all(layer["reason"] for layer in layers.values()), f"{name} leaves a layer without a reason"
        if target.weight_only or not result.recipe.activations.quantize:
            assert layers[wide]["mode"] == "weight-only", f"{name} leaves the weight of a plain layer in float"
        else:
            has_kernel = layers[wide]["mode"] in ("integer", "dynamic") or wide in job.details.get("step-back", ())
            assert has_kernel, f"{name} gives a plain layer no integer kernel"
        if all(quantizer.spec.bits >= 8 for quantizer in result.config.quantizers()):
            worst = min(output["sqnr_db"] for output in result.report["outputs"])
            assert worst >= _USABLE_DB, f"{result.recipe.name} on {name} leaves an output at {worst} dB"
        unchecked += _check_export(job, result, graph, suffix)
    graph, feeds = cases[-1]
    for role, pin in [*_PINS, ("activations", {"dynamic": True})] if target.dynamic else _PINS:
        _check_pin(name, registry, graph, feeds, role, pin)
    for format in [*sorted(target.formats - STANDARD.keys()), _Cubes.name]:
        try:
            recipe = {"extends": "float", "weights": {"kind": format}}
            job = start(graph, feeds, recipe=recipe, backend=name, registry=registry)
            unchecked += _check_export(job, finish(job), graph, suffix)
        except InputError as error:
            refusal = str(error)
            assert format in refusal, f'{name} fails on the format "{format}", and does not name it: {refusal}'
    unchecked = list(dict.fromkeys(unchecked))
    for sentence in unchecked:
        warnings.warn(f"check_backend({name!r}): {sentence}", stacklevel=2)
    return unchecked


def _subjects(graph: Graph, registry: Registry) -> tuple[str, str]:
    """The names of the layer that is to be quantized, and of the one that is to stay float."""
    weights = Executor(graph, registry=registry).weights
    names = [operation.name for operation in graph.walk() if any(w.data is not None for w in weights(operation))]
    return "wide" if "wide" in names else names[0], "kept" if "kept" in names else names[-1]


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


def _check_export(job: Job, result: Result, graph: Graph, suffix: str) -> list[str]:
    """Returns what could not be checked."""
    backend = load_backend(result.backend, result.registry)
    with scratch_folder() as scratch:
        try:
            file = WrittenFile(_check_writing(result, scratch, suffix), graph, result.registry)
        except MissingRuntime as error:
            return [f"No file was written, so none was checked: {error}."]
        if isinstance(backend, Checking):
            broken = backend.check(file).broken_rules
            assert not broken, f"{result.backend} breaks its own rules: {broken}"
        if not isinstance(backend, Runnable) and suffix != ".onnx":
            return ['The file was not compared with the simulation, as the backend has no method "open" to run it.']
        try:
            runner = open_runner(backend, file) if isinstance(backend, Runnable) else OnnxRunner(file, stand_in=True)
        except MissingRuntime as error:
            return [f"The file was not compared with the simulation: {error}."]
        with closing(runner):
            _check_outputs(job, result, runner)
    if runner.is_stand_in:
        return [f"The file was not run in the runtime that it is for, but in {runner.runtime}."]
    return []


def _check_writing(result: Result, scratch: Path, suffix: str) -> Path:
    """Returns the path of an export."""
    name, before = result.backend, _state(result)
    first, second = (scratch / folder / f"model{suffix}" for folder in ("first", "second"))
    first.parent.mkdir()
    second.parent.mkdir()
    export = result.export(first, measure=False)
    written = any(file.is_relative_to(first) for file in export.files)
    assert written, f"{name} does not write the file or folder that it is asked for"
    assert all(isinstance(note, str) and len(note) > 1 for note in export.notes), f"{name} must return sentences"
    assert _state(result) == before, f"{name} changes the graph or the config as it writes"
    result.save(run := scratch / "run.qcore")
    again = load_result(run, registry=result.registry).export(second, measure=False)
    assert [f.name for f in export.files] == [f.name for f in again.files], f"{name} writes other files from a run"
    if suffix == ".onnx":  # a vendor's own serializer may number its nodes anew each time
        same = all(one.read_bytes() == other.read_bytes() for one, other in zip(export.files, again.files, strict=True))
        assert same, f"{name} writes other bytes from the saved run"
        onnx.checker.check_model(first, full_check=True)
    return first


def _check_outputs(job: Job, result: Result, runner: Runner) -> None:
    evaluation = job.evaluator.measure(runner.run, result.run, runner.accepted(job.samples[:2]))
    for output, requirement in evaluation.requirements.items():
        found = requirement.sqnr
        agrees = found.overall >= _AGREEING_DB if found.is_float else found.agreement >= _AGREEING_SHARE
        figures = requirement.row()["text"]
        assert agrees, f'the file of {result.backend} differs from the simulation: "{output}" has {figures}'


def _check_pin(name: str, registry: Registry, graph: Graph, feeds: Feeds, role: str, pin: dict[str, Any]) -> None:
    recipe = {"extends": "float", "weights": {"quantize": True}, "activations": {"quantize": True}} | {role: pin}
    try:
        result = quantize(graph, feeds, recipe, name, registry=registry)
    except InputError:
        return
    quantizer = result.config.input(_subjects(graph, registry)[0], int(role == "weights"))
    delivered = quantizer and all(getattr(quantizer.spec, key) == value for key, value in pin.items())
    assert delivered, f"{name} neither delivers nor refuses {role} with {pin}"
