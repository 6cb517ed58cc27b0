"""The backend, and what it tells the user about a file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import torch

import qcore
from qcore.data import Ultralytics
from qcore.errors import listing
from qcore.pipeline import WrittenFile
from qcore_litert import ultralytics
from qcore_litert.file.flatbuffer import serialize
from qcore_litert.file.program import Program, Tensor
from qcore_litert.lowering.interface import Interface, lower
from qcore_litert.target import LiteRtTarget
from qcore_litert.verify.runner import LiteRunner


@dataclass(frozen=True)
class LiteRt:
    """A .tflite file, for LiteRT on phones, for TFLite Micro, and for small NPUs."""

    #: Take and give int8 codes, and compute all between in integers: for microcontrollers and NPUs.
    integer_io: bool = False
    #: Give the parts of an output that a Concat makes as separate outputs, NAME_0 and on, each with its own scale.
    #: Keypoints and their confidences are two parts.
    split_outputs: bool = False
    #: Take and give images as [batch, height, width, channels]. False keeps the model's layout, at a Transpose each.
    channels_last: bool = True
    #: Write a model of Ultralytics' as their loader needs it: with its metadata, and boxes and keypoints from 0 to 1.
    #: That holds for float outputs that are not split.
    ultralytics: bool = True

    @property
    def target(self) -> LiteRtTarget:
        return LiteRtTarget.of(
            integer_io=self.integer_io, channels_last=self.channels_last, split_outputs=self.split_outputs
        )

    def write(self, graph: qcore.Graph, config: qcore.QuantConfig, path: Path, registry: qcore.Registry) -> list[str]:
        program, interface = lower(graph, config, self.target, registry)
        theirs, remarks = self._adapt_to_ultralytics(graph, program)
        content = serialize(program, asdict(interface))
        path.write_bytes(ultralytics.with_metadata(content, theirs) if theirs else content)
        notes = [f"Input {_describe(tensor, interface)}" for tensor in program.inputs]
        notes += [f"Output {_describe(tensor, interface)}" for tensor in program.outputs]
        for name, (axis, parts) in interface.parts.items():
            notes.append(f'The model\'s "{name}" is {" and ".join(parts)}, joined along its axis {axis}.')
            if order := interface.orders.get(name):
                notes[-1] += f" It has their slices in the order {listing(map(str, order), 16)}."
        return [*notes, *remarks, *self._operators(program)]

    def _adapt_to_ultralytics(self, graph: qcore.Graph, program: Program) -> tuple[Ultralytics | None, list[str]]:
        """The metadata for their loader, if the file is to have any; and what the user should know of that."""
        theirs = ultralytics.for_loader(graph, program) if self.ultralytics else None
        if theirs is None or not (self.split_outputs or ultralytics.has_pixels(theirs, program)):
            return theirs, []
        if self.integer_io or self.split_outputs:
            return None, ["Boxes stay in pixels. Ultralytics reads only a file without integer_io and split_outputs."]
        ultralytics.divide_boxes(theirs, program)
        return theirs, ["Boxes are from 0 to 1, for Ultralytics; --backend litert:ultralytics=false keeps pixels."]

    def _operators(self, program: Program) -> list[str]:
        operators = [operator for part in program.walk() for operator in part.operators]
        notes = [f"Operators: {_counted(operator.code for operator in operators)}"]
        in_float = [op.code for op in operators if any(t.dtype == torch.float32 for t in (*op.inputs, *op.outputs))]
        if self.integer_io and in_float:
            notes.append(f"These read or write floats, so an NPU leaves them to the CPU: {_counted(in_float)}.")
        if not self.integer_io and any(op.inputs[0].dtype == torch.int16 for op in operators):
            notes.append(
                "16-bit activations are for NPUs and microcontrollers. A phone's CPU runs them slower than float."
            )
        return notes

    def open(self, file: WrittenFile) -> qcore.Runner:
        return LiteRunner(file)

    def open_float(self, file: WrittenFile, scratch: Path) -> qcore.Runner:
        """The graph is prepared again, as float kernels are fastest on other operators than integer ones."""
        plain, path = LiteRt(channels_last=self.channels_last, ultralytics=self.ultralytics), scratch / "float.tflite"
        prepared = qcore.quantize(file.graph, recipe="float", backend="litert", registry=file.registry).graph
        plain.write(prepared, qcore.QuantConfig(), path, file.registry)
        return LiteRunner(replace(file, path=path))


def _describe(tensor: Tensor, interface: Interface) -> str:
    words = [f'"{tensor.name}" is {qcore.ValueType(tensor.dtype, tensor.shape)}']
    if tensor.name in interface.channels_last:
        words.append("channels-last (NHWC)")
    if tensor.grid:
        words.append(f"with scale {tensor.grid.scale:.9g} and zero point {tensor.grid.zero_point}")
    return ", ".join(words) + "."


def _counted(codes: Iterable[str]) -> str:
    return ", ".join(f"{count} {code}" for code, count in Counter(codes).most_common())
