"""Rockchip's NPUs: Q/DQ ONNX that rknn-toolkit2 compiles with its scales as they are."""

from __future__ import annotations

import re
import sys
import tempfile
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import qcore
from qcore.onnx import QdqReader
from qcore.pipeline import Findings, MissingRuntime, WrittenFile
from qcore_targets.backend import QdqBackend
from qcore_targets.running import Feed, Worker, WorkerRunner, is_installed, sizes_of
from qcore_targets.target import ChipTarget
from qcore_targets.writer import ChipWriter

#: A row of the compiler's table of layers: the operator, its type of data, and its processor.
_LAYER = re.compile(r"\] \d+ +(\w+) +([A-Z]+\d*) +(NPU|CPU) ")
_NO_WORK = ("InputOperator", "OutputOperator", "Reshape", "exDataConvert")


class RknnWriter(ChipWriter):
    def lower(self) -> qcore.Graph:
        """The toolkit loses a dequantized output that other nodes read too, so those get a decoder of their own."""
        graph = super().lower()
        for name in graph.outputs:
            if (decoder := graph.producer(name)) and decoder.type == "DequantizeLinear" and graph.consumers(name):
                graph.replace_uses(name, graph.add(decoder.type, decoder.inputs, after=decoder).outputs[0])
        return graph


@dataclass(frozen=True)
class Rknn(QdqBackend):
    """Rockchip's NPUs: Q/DQ ONNX, or the compiled model where the output ends in .rknn.

    It takes asymmetric int8, with weights per channel. What is not quantized runs in float16, and `verify` says which
    layers do. `-o m.rknn` has fixed sizes and a batch of 1, and its source is kept as `m.qdq.onnx`. Install
    rknn-toolkit2 in an environment of its own, with `setuptools<81`, and pass `--backend rknn:python=ENV/bin/python`.
    """

    #: The chip, as rknn-toolkit2 names it.
    platform: str = "rk3588"
    #: The interpreter of an environment with rknn-toolkit2, which needs older releases of torch and onnx than qcore.
    python: str | None = None

    companions = ("*.qdq.onnx", "*.qdq.onnx.data")
    writer = RknnWriter
    table = "rknn"

    @property
    def target(self) -> ChipTarget:
        target = super().target
        return replace(target, passes=("fix-shapes", *target.passes))

    def side_files(self, graph: qcore.Graph, path: Path) -> list[Path]:
        if not _is_compiled(path):
            return super().side_files(graph, path)
        self._toolkit()  # this is asked before any work
        return [_source(path), *super().side_files(graph, _source(path))]

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        if not _is_compiled(path):
            notes = super().write(graph, config, path, registry)
            return [*notes, "In rknn-toolkit2, build it with optimization_level=2 and do_quantization=False."]
        notes = super().write(graph, config, _source(path), registry)
        request = {"model": str(_source(path).absolute()), "platform": self.platform, "export": "model.rknn"}
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            log = self._toolkit().call(request, Path(folder), "model.rknn")
            Path(folder, "model.rknn").replace(path)
        return [*notes, _assignment(log, self.platform)]

    def check(self, file: WrittenFile) -> Findings:
        if not _is_compiled(file.path):
            return super().check(file)
        source = _source(file.path)
        note = f"Only a device runs {file.path.name}, so {source.name}, its source, was checked."
        return Findings(notes=[note]) + super().check(replace(file, path=source))

    def open(self, file: WrittenFile) -> qcore.Runner:
        if _is_compiled(file.path):
            file = replace(file, path=_source(file.path))
        if self.python is None and not is_installed("rknn"):
            return super().open(file)
        return _Simulator(self._toolkit(), file, self.platform)

    def _toolkit(self) -> Worker:
        if self.python is None and not is_installed("rknn"):
            raise MissingRuntime(
                "a .rknn file needs rknn-toolkit2: install it in an environment of its own, and name that with "
                '--backend "rknn:python=ENV/bin/python"; or write .onnx, and compile that yourself'
            )
        python = Path(self.python or sys.executable).expanduser().absolute()
        if not python.is_file():
            raise qcore.InputError(f'the interpreter "{self.python}" does not exist')
        return Worker("rknn-toolkit2", "with_rknn", str(python))


class _Simulator(WorkerRunner):
    is_stand_in = True

    def __init__(self, toolkit: Worker, file: WrittenFile, platform: str) -> None:
        graph = QdqReader(file.path).graph
        super().__init__(toolkit, {"model": str(file.path.absolute()), "platform": platform}, graph)
        self.runtime, self._platform = "rknn-toolkit2's simulator", platform
        self._sizes = sizes_of(graph, file)

    def accepted(self, samples: qcore.Samples) -> qcore.Samples:
        return self._sizes.fit(samples)

    def run(self, feed: Feed) -> dict[str, Any]:
        return self._sizes.run(super().run, feed)

    def inspect(self, feed: Feed) -> Findings:
        return Findings(notes=[_assignment(self.stop(), self._platform)])


def _assignment(log: str, platform: str) -> str:
    rows = [row for row in _LAYER.findall(log) if row[0] not in _NO_WORK]
    types = Counter(dtype.lower() for _, dtype, processor in rows if processor == "NPU")
    left = Counter(kind for kind, _, processor in rows if processor == "CPU")
    on_npu = " and ".join(f"{count} in {dtype}" for dtype, count in types.most_common()) or "none"
    on_cpu = ", ".join(f"{count} {kind}" for kind, count in left.most_common()) or "none"
    return f"Of the compiled layers, the NPU of the {platform} runs {on_npu}, and leaves {on_cpu} to the CPU."


def _is_compiled(path: Path) -> bool:
    return path.suffix.casefold() == ".rknn"


def _source(path: Path) -> Path:
    return path.with_name(f"{path.stem}.qdq.onnx")
